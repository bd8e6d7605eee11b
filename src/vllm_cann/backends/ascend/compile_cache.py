"""The folder of compiled graphs. They are code, so only the user must be able to change them."""

import errno
import grp
import hashlib
import logging
import os
import pwd
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_cann.disk_cache import DiskCache

logger = logging.getLogger("vllm.cann")
_NAME_LENGTH = 32


@dataclass(frozen=True)
class CompileCache:
    folder: Path
    most_bytes: int

    def entry(self, key: str) -> Path:
        """A folder that holds only what this user has saved for the key, or else an `OSError`."""
        name = hashlib.sha256(key.encode()).hexdigest()[:_NAME_LENGTH]
        entry = _private_folder(self.folder) / name
        with suppress(FileNotFoundError):
            if doubt := _doubt_about_entry(entry):
                logger.warning("Discarding a cache entry, as %s.", doubt)
                _delete(entry)
        entry.mkdir(mode=0o700, exist_ok=True)
        self._limit(entry).mark_used(entry)
        return entry

    def note_saved(self, entry: Path) -> None:
        with suppress(FileNotFoundError):  # another process has evicted it
            for path in entry.rglob("*"):  # the compilers make their folders by the umask
                path.chmod(0o700 if path.is_dir() else 0o600)
        self._limit(entry).evict()  # a scan costs little beside compiling

    def _limit(self, entry: Path) -> DiskCache:
        return DiskCache(entry.parent, self.most_bytes, f"[0-9a-f]{{{_NAME_LENGTH}}}", ".*")


def _private_folder(folder: Path) -> Path:
    """Made if need be, and named without links, so that nobody else can redirect the path later."""
    folder = Path(os.path.realpath(folder))
    for path in [*reversed(folder.parents), folder]:
        path.mkdir(mode=0o700, exist_ok=True)
        if doubt := _doubt_about(path, is_above=path != folder):
            raise PermissionError(
                f"{doubt}, and a cached graph is code. Correct that, or set TORCHAIR_CACHE_HOME "
                "to a folder that only you can change"
            )
    return folder


def _doubt_about_entry(path: Path) -> str | None:
    if doubt := _doubt_about(path, is_above=False):
        return doubt
    contents = path.iterdir() if path.is_dir() else ()
    return next(filter(None, map(_doubt_about_entry, contents)), None)


def _doubt_about(path: Path, is_above: bool) -> str | None:
    """A folder above the cache may also be root's, or like /tmp, where none can move another's."""
    status = path.lstat()
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        return f"{path} is a link or a special file"
    if status.st_uid != os.geteuid() and not (is_above and status.st_uid == 0):
        return f"{path} belongs to another user"
    if is_above and status.st_mode & stat.S_ISVTX:
        return None
    if status.st_mode & stat.S_IWOTH:
        return f"every user can write to {path}"
    if status.st_mode & stat.S_IWGRP and (_has_acl(path) or not _is_own_group(status.st_gid)):
        return f"other users of its group or ACL can write to {path}"
    return None


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and a umask that lets it write."""
    try:
        user = pwd.getpwuid(os.geteuid())
        group = grp.getgrgid(number)
    except KeyError:
        return False
    return number == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}


def _has_acl(path: Path) -> bool:
    """With one, the group's bits stand for all the users and groups that it names."""
    try:
        os.getxattr(path, "system.posix_acl_access")
    except OSError as error:
        return error.errno not in (errno.ENODATA, errno.ENOTSUP)
    return True


def _delete(entry: Path) -> None:
    """It is moved first, as this user may not be allowed to delete all that is in it."""
    if not stat.S_ISDIR(entry.lstat().st_mode):
        entry.unlink()
        return
    moved = entry.rename(entry.with_name(os.urandom(_NAME_LENGTH // 2).hex()))
    shutil.rmtree(moved, ignore_errors=True)
