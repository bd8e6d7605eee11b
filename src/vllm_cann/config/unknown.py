"""Finds unknown keys, and suggests the closest known name."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from vllm_cann.config.options import OptionSource


def unknown_keys(
    source: OptionSource, known: Collection[str], ignored: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """The unknown and ignored keys, each with a remark that may be empty."""
    groups = dict.fromkeys(path.rpartition(".")[0] for path in (*known, *ignored) if "." in path)
    paths = [*known, *groups, *ignored]

    def within(keys: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in keys.items():
            path = f"{prefix}{key}"
            if value is None:
                continue
            if path not in paths:
                yield source.heading + path, _nearest_key(path, paths, ignored)
            elif "." in key:
                yield source.heading + path, " Write it as one object inside another."
            elif path in ignored:
                yield source.heading + path, f" {ignored[path]}"
            elif path in groups and isinstance(value, Mapping):
                yield from within(value, f"{path}.")

    return within(source.keys, "")


def hint_for(nearest: str, is_ignored: bool) -> str:
    if is_ignored:
        return f" The closest known option is {nearest}, which this plugin also ignores."
    return f" Did you mean {nearest}?"


def _nearest_key(path: str, paths: list[str], ignored: Collection[str]) -> str:
    """Suggests the closest key at any level of nesting, preferring the key's own group."""
    group, _, key = path.rpartition(".")
    places = [other.rpartition(".")[::2] for other in paths]
    if not (matches := get_close_matches(key, {name for _, name in places}, 1, 0.75)):
        return ""
    homes = [home for home, name in places if name == matches[0]]
    home = group if group in homes else homes[0]
    nearest = f"{home}.{matches[0]}".lstrip(".")
    words = matches[0] if home == group else nearest if home else f"{nearest}, at the top level"
    return hint_for(words, nearest in ignored)
