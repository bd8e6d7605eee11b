"""Finding the package's built files, and writing others."""

import errno
import os
import sys
from pathlib import Path


def find_built(*parts: str) -> Path | None:
    # An editable install keeps the sources and the built files in two folders.
    paths = (Path(folder, *parts) for folder in sys.modules["vllm_cann"].__path__)
    return next((path for path in paths if path.exists()), None)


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
