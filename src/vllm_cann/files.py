"""Writing files."""

import errno
import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    path = path.resolve()  # write through a link, not over it
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
