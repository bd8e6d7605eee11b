"""What to say of a name that no option has."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from vllm_cann.config.options import OptionSource


def stray_keys(
    source: OptionSource, known: Collection[str], idle: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Each with the reason why it has no effect, or the nearest name, or nothing."""
    groups = dict.fromkeys(path.rpartition(".")[0] for path in (*known, *idle) if "." in path)
    paths = [*known, *groups, *idle]

    def within(keys: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in keys.items():
            path = f"{prefix}{key}"
            if value is None:
                continue
            if path not in paths:
                yield source.heading + path, _nearest_key(path, paths, idle)
            elif "." in key:
                yield source.heading + path, " Write it as one object inside another."
            elif path in idle:
                yield source.heading + path, f" {idle[path]}"
            elif path in groups and isinstance(value, Mapping):
                yield from within(value, f"{path}.")

    return within(source.keys, "")


def hint_for(nearest: str, is_idle: bool) -> str:
    return f" Nor has the nearest name, {nearest}." if is_idle else f" Did you mean {nearest}?"


def _nearest_key(path: str, paths: list[str], idle: Collection[str]) -> str:
    """At any level, but its own comes first."""
    group, _, key = path.rpartition(".")
    places = [other.rpartition(".")[::2] for other in paths]
    if not (matches := get_close_matches(key, {name for _, name in places}, 1, 0.75)):
        return ""
    homes = [home for home, name in places if name == matches[0]]
    home = group if group in homes else homes[0]
    nearest = f"{home}.{matches[0]}".lstrip(".")
    words = matches[0] if home == group else nearest if home else f"{nearest}, at the top level"
    return hint_for(words, nearest in idle)
