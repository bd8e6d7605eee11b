"""Finding the package's built files, reading users' JSON files, and writing files."""

import errno
import json
import os
import sys
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vllm_cann.errors import LaunchError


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


def write_for_user(path: Path, text: str, option: str) -> None:
    """Writes to a path that the user gave with `option`. An error names that option."""
    try:
        write_atomically(path, text)
    except OSError as error:
        raise LaunchError(
            f"Cannot write {path}: {error.strerror}. Give another {option}."
        ) from None


def read_json_object(source: Path | bytes, most_bytes: int) -> dict[str, Any]:
    if not isinstance(document := read_json(source, most_bytes), dict):
        raise ValueError(f"it holds {shown(document)}, not an object")
    return document


def read_json(source: Path | bytes, most_bytes: int) -> Any:
    """Parses a JSON file or bytes.

    A `ValueError` says what is wrong, as a clause. 2.0 is read as 2, since NumPy may write it so.
    """
    try:
        if isinstance(source, Path) and not source.is_file():  # a pipe might never end
            raise ValueError("it is not a file" if source.exists() else "there is no such file")
        if (source.stat().st_size if isinstance(source, Path) else len(source)) > most_bytes:
            raise ValueError(f"it is larger than {most_bytes // 2**20} MiB")
        content = source.read_bytes() if isinstance(source, Path) else source
        document = json.loads(content, object_pairs_hook=_without_repeats, parse_float=_number)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("it is empty") from None
        rest = error.doc[error.pos :][:30].partition("\n")[0]
        place = (
            f"line {error.lineno}, column {error.colno}, at {shown(rest) if rest else 'its end'}"
        )
        raise ValueError(f"it is not JSON ({error.msg}: {place})") from None
    except (UnicodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    return document


def faults_of(error: ValidationError) -> str:
    """What is wrong with the values of a JSON object, as a clause. The first fault of each key."""
    faults: dict[object, str] = {}
    for problem in error.errors():
        key = problem["loc"][0]
        reason = problem["msg"].replace("Input should", "it should")
        fault = f"has {shown(problem['input'])} ({reason})"
        faults.setdefault(
            key, f"{shown(key)} {'is missing' if problem['type'] == 'missing' else fault}"
        )
    return ", and ".join(faults.values())


def first_fault(error: ValidationError, root: str = "") -> str:
    """The first fault in a nested JSON value that is called `root`, as a clause with its path."""
    problem = error.errors(include_url=False)[0]
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"]]
    is_missing = problem["type"] == "missing"
    path = "".join([root, *(steps[:-1] if is_missing else steps)]).lstrip(".") or "it"
    if is_missing:
        return f"{path} has no {problem['loc'][-1]}"
    if problem["type"] in ("model_type", "dataclass_type"):  # pydantic would name our class
        reason = "not an object"
    elif problem["type"] == "too_short":
        reason = "but should not be empty"
    else:
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "but should")
    return f"{path} is {shown(problem['input'])}, {reason}"


def shown(value: object, most: int = 70) -> str:
    """The start of a value's JSON, for a message. The rest may be too large or deep to encode."""
    text = "".join(islice(json.JSONEncoder().iterencode(value), 2 * most))
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    for key, value in pairs if len(found) < len(pairs) else ():
        if value != found[key]:
            times = Counter(name for name, _ in pairs)[key]
            raise ValueError(f"{shown(key)} is given {times} times in {shown(found)}")
    return found
