"""The disk cache of compiled graphs. They are code, so only the user may be able to write it."""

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
        """The folder for `key`, with only files that this user saved.

        Raises `OSError` if unsafe.
        """
        name = hashlib.sha256(key.encode()).hexdigest()[:_NAME_LENGTH]
        entry = _private_folder(self.folder) / name
        with suppress(FileNotFoundError):
            if problem := _entry_problem(entry):
                logger.warning("Discarding a cache entry, as %s.", problem)
                _delete(entry)
        entry.mkdir(mode=0o700, exist_ok=True)
        self._limit(entry).mark_used(entry)
        return entry

    def note_saved(self, entry: Path) -> None:
        with suppress(FileNotFoundError):  # another process may have evicted it
            for path in entry.rglob("*"):  # the compilers create files with the umask's permissions
                path.chmod(0o700 if path.is_dir() else 0o600)
        self._limit(entry).evict()  # a scan is cheap compared with compiling

    def _limit(self, entry: Path) -> DiskCache:
        return DiskCache(entry.parent, self.most_bytes, f"[0-9a-f]{{{_NAME_LENGTH}}}", ".*")


def _private_folder(folder: Path) -> Path:
    """Create and check the folder. The result has no symlinks that another user could redirect."""
    folder = Path(os.path.realpath(folder))
    for path in [*reversed(folder.parents), folder]:
        path.mkdir(mode=0o700, exist_ok=True)
        if problem := _permission_problem(path, is_ancestor=path != folder):
            raise PermissionError(
                f"{problem}, and a cached graph is code. Correct that, or set TORCHAIR_CACHE_HOME "
                "to a folder that only you can change"
            )
    return folder


def _entry_problem(path: Path) -> str | None:
    if problem := _permission_problem(path, is_ancestor=False):
        return problem
    contents = path.iterdir() if path.is_dir() else ()
    return next(filter(None, map(_entry_problem, contents)), None)


def _permission_problem(path: Path, is_ancestor: bool) -> str | None:
    """Why another user could change `path`, or None.

    An ancestor of the cache may also belong to root, or have the sticky bit like /tmp.
    """
    status = path.lstat()
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        return f"{path} is a link or a special file"
    if status.st_uid != os.geteuid() and not (is_ancestor and status.st_uid == 0):
        return f"{path} belongs to another user"
    if is_ancestor and status.st_mode & stat.S_ISVTX:
        return None
    if status.st_mode & stat.S_IWOTH:
        return f"every user can write to {path}"
    if status.st_mode & stat.S_IWGRP and (_has_acl(path) or not _is_own_group(status.st_gid)):
        return f"other users of its group or ACL can write to {path}"
    return None


def _is_own_group(number: int) -> bool:
    """Whether the group is the user's private group, which many umasks make writable."""
    try:
        user = pwd.getpwuid(os.geteuid())
        group = grp.getgrgid(number)
    except KeyError:
        return False
    return number == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}


def _has_acl(path: Path) -> bool:
    """Whether `path` has a POSIX ACL. If so, its group bits cover everyone that the ACL names."""
    try:
        os.getxattr(path, "system.posix_acl_access")
    except OSError as error:
        return error.errno not in (errno.ENODATA, errno.ENOTSUP)
    return True


def _delete(entry: Path) -> None:
    """Rename the entry and then delete it, as this user may be unable to delete it all."""
    if not stat.S_ISDIR(entry.lstat().st_mode):
        entry.unlink()
        return
    moved = entry.rename(entry.with_name(os.urandom(_NAME_LENGTH // 2).hex()))
    shutil.rmtree(moved, ignore_errors=True)
