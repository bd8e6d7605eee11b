"""Finds the problems that a launch's first problems hide, by checking it without their causes."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from vllm_cann.check.launch import flag_of
from vllm_cann.check.report import Report
from vllm_cann.config.options import FLAG as ADDITIONAL_CONFIG

_MOST_ROUNDS = 12
_VARIABLE = re.compile("VLLM_(?!CANN_)|ASCEND_|HCCL_|PYTORCH_NPU_")
# Without one of these, a launch needs other memory and other devices.
_LAYOUT = re.compile(
    r"--(tensor|pipeline|data)-parallel-size|--enable-expert-parallel|--quantization|--devices"
)


def later_problems(
    words: list[str], first: Report, attempt: Callable[[list[str], bool], Report]
) -> list[str]:
    """`attempt` checks a launch, and starts its workers only if its second argument is true."""
    problems = list(first.problems)
    removed = set[str]()
    report = first
    keeps_layout = True
    for _ in range(_MOST_ROUNDS):
        causes = {cause for problem in report.problems if (cause := _cause(problem, words))}
        if report.layout or not causes:  # with a layout, the check has gone as far as it can
            break
        keeps_layout &= not any(map(_LAYOUT.search, report.problems))
        # A problem that names a removed option, or the fix for one, may be the removal's doing.
        removed |= causes.union(*(re.findall(r"--[\w-]+", line) for line in report.problems))
        words = _without(words, causes)
        report = attempt(words, keeps_layout)
        for problem in report.problems:
            names_removed = any(_find(name, problem) for name in removed)
            if not names_removed and (keeps_layout or not _LAYOUT.search(problem)):
                problems.append(problem)
    return [*dict.fromkeys(problems)][len(first.problems) :]


def _cause(problem: str, words: list[str]) -> str | None:
    """The flag, key or variable of the launch that the problem names first."""
    flags = [flag for word in words if (flag := flag_of(word))]
    keys = [key for _, config in _additional_configs(words) for key in config]
    variables = filter(_VARIABLE.match, os.environ)
    if any(_find(key, problem) for key in keys):
        flags = [flag for flag in flags if flag != ADDITIONAL_CONFIG]
    names = *flags, *keys, *variables
    places = {name: match.start() for name in names if (match := _find(name, problem))}
    return min(places, key=places.__getitem__, default=None)


def _find(name: str, problem: str) -> re.Match[str] | None:
    """vLLM's messages may spell --max-model-len as max_model_len."""
    field = name.removeprefix("--").replace("-", "_")
    spellings = [name, field] if "_" in field else [name]
    return re.search(rf"(?<![\w-])({'|'.join(map(re.escape, spellings))})(?![\w-])", problem)


def _additional_configs(words: list[str]) -> Iterator[tuple[int, dict[str, object]]]:
    for at, word in enumerate(words[1:], 1):
        if flag_of(words[at - 1]) == ADDITIONAL_CONFIG:
            with suppress(ValueError, TypeError, RecursionError):
                yield at, {**json.loads(word)}


def _without(words: list[str], causes: set[str]) -> list[str]:
    """The launch without these flags and keys. The variables among them are unset."""
    for name in causes:
        os.environ.pop(name, None)
    words = list(words)
    for at, config in _additional_configs(words):
        words[at] = json.dumps({key: config[key] for key in config if key not in causes})
    kept = []
    is_removed = False
    for word in words:
        if flag := flag_of(word):
            is_removed = flag in causes
        if not is_removed:
            kept.append(word)
    return kept
