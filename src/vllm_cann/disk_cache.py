"""A size limit for a cache folder that several processes and hosts may share.

An entry is a subfolder, and its modification time is that of its last use. Nothing is locked, so
readers and writers must expect an entry to go at any moment.
"""

import logging
import os
import random
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger("vllm.cann")

_HEADROOM = 0.1  # the share of the limit that a scan leaves free
_SCANS_PER_HEADROOM = 3
_LEAST_FILE_BYTES = 4096  # a block, so that the limit bounds the number of files too


class _Entry(NamedTuple):
    last_use: int
    name: str
    size: int


class DiskCache:
    """Deletes the least recently used entries of `folder`, to keep it within `most_bytes`.

    The regular expressions say what is ours: `entry_names` for the subfolders, and `content_names`
    for the files and folders in those. Nothing else is counted or deleted, and no link in the
    folder is followed.
    """

    def __init__(self, folder: Path, most_bytes: int, entry_names: str, content_names: str) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._headroom = int(most_bytes * _HEADROOM)
        self._entry_names = re.compile(entry_names)
        self._content_names = re.compile(content_names)
        self._bytes_until_scan = 0.0
        self._lock = threading.Lock()
        self._is_scanning = False

    def mark_used(self, entry: Path) -> None:
        """Records a cache hit on the entry. Writing a file into the entry has the same effect."""
        with suppress(OSError):  # it has gone, or this user may only read it
            os.utime(entry, follow_symlinks=False)

    def note_saved(self, size: int) -> None:
        """Records that `size` bytes were saved. Now and then this starts `evict` in a thread."""
        with self._lock:
            self._bytes_until_scan -= max(size, _LEAST_FILE_BYTES)
            if self._bytes_until_scan > 0 or self._is_scanning:
                return
            self._is_scanning = True
        threading.Thread(target=self._evict_while_due, name="disk-cache", daemon=True).start()

    def evict(self) -> None:
        """Scans the whole folder, and frees a tenth of the limit for the saves that follow."""
        try:
            with _opened(self._folder) as root:
                self._evict_in(root)
        except FileNotFoundError:
            pass
        except OSError as error:
            logger.warning("%s is not kept within its size limit: %s.", self._folder, error)

    def _evict_while_due(self) -> None:
        while True:
            with self._lock:
                if self._bytes_until_scan > 0:
                    self._is_scanning = False
                    return
                # Writers do not know of one another. With random intervals, they together still
                # scan at this rate for each byte, however many they are.
                share = min(random.SystemRandom().expovariate(_SCANS_PER_HEADROOM), 1)
                self._bytes_until_scan = 1 + share * self._headroom
            self.evict()

    def _evict_in(self, root: int) -> None:
        entries = list(self._entries(root))
        room = self._most_bytes - self._headroom
        excess = sum(entry.size for entry in entries) - room
        # An entry that can never fit goes first, or it would take all the others with it.
        entries.sort(key=lambda entry: (entry.size <= room, entry.last_use))
        for entry in entries:
            if excess <= 0:
                return
            # Another user's entry may be out of reach. One that has gone is freed all the same.
            with suppress(OSError):
                with suppress(FileNotFoundError):
                    self._delete(entry.name, root)
                excess -= entry.size
        if excess > self._headroom:
            logger.warning("%s is over its size limit, and the rest is read-only.", self._folder)

    def _entries(self, root: int) -> Iterator[_Entry]:
        for found in _listing(root, self._entry_names):
            with suppress(OSError):  # it is a file or a link, or has gone
                if size := self._size(found.name, root):
                    yield _Entry(found.stat(follow_symlinks=False).st_mtime_ns, found.name, size)

    def _size(self, name: str, parent: int) -> int:
        size = 0
        with _opened(name, parent) as folder:
            for found in _listing(folder, self._content_names):
                if found.is_dir(follow_symlinks=False):
                    size += self._size(found.name, folder)
                elif found.is_file(follow_symlinks=False):
                    size += max(found.stat(follow_symlinks=False).st_size, _LEAST_FILE_BYTES)
        return size

    def _delete(self, name: str, parent: int) -> None:
        with _opened(name, parent) as folder:
            for found in _listing(folder, self._content_names):
                if found.is_dir(follow_symlinks=False):
                    self._delete(found.name, folder)
                elif found.is_file(follow_symlinks=False):
                    os.unlink(found.name, dir_fd=folder)
        with suppress(OSError):  # it holds something that is not ours
            os.rmdir(name, dir_fd=parent)


@contextmanager
def _opened(path: Path | str, parent: int | None = None) -> Iterator[int]:
    """Opens a folder as a descriptor, so that replacing the folder with a link cannot redirect
    later calls."""
    no_link = 0 if parent is None else os.O_NOFOLLOW  # the user may name the root by a link
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | no_link, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _listing(folder: int, names: re.Pattern[str]) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        return [found for found in listing if names.fullmatch(found.name)]
