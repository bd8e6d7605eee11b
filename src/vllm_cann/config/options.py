"""Options, declared once: each with its type, default, spellings and description.

A spelling in capitals is a variable, and any other is a dotted path into a JSON object.
`tests/options_page.py` writes docs/options.md from the declarations.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from vllm_cann.errors import LaunchError

if TYPE_CHECKING:  # vLLM imports this to find its platform
    from vllm.config import VllmConfig

FLAG = "--additional-config"
# The limits of that flag's value.
MOST_CHARACTERS = 2**16
MOST_LEVELS = 16


def _shown(value: object) -> str:
    return text if len(text := repr(value)) <= 80 else f"{text[:77]}..."


def _check_name(path: Path) -> Path:
    name = os.fsencode(path)
    if b"\0" in name or len(name) > 4000 or max(map(len, name.split(b"/"))) > 255:
        raise ValueError("No file can have that name")
    return path


Count = Annotated[int, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
FileName = Annotated[Path, AfterValidator(_check_name)]


class Also:
    """Marks a field with more spellings, after its own path.

    The first that the user gives counts.
    """

    def __init__(self, *names: str) -> None:
        self.names = names


class Only(Also):
    """Marks a field with spellings that replace its own path."""


class Option(NamedTuple):
    """One option, with its spellings in order of precedence."""

    path: str
    names: tuple[str, ...]
    field: FieldInfo
    type: TypeAdapter[Any]


@dataclass(frozen=True)
class OptionSource:
    """The keys and variables that a user has given. Null and empty strings count as not given."""

    keys: Mapping[str, Any]
    environment: Mapping[str, str]
    heading: str = f"{FLAG} "  # how a message names the place of the keys

    def label(self, name: str) -> str:
        return name if name.isupper() else self.heading + name

    def get(self, name: str) -> Any:
        value: Any = self.environment if name.isupper() else self.keys
        parts = name.split(".")
        for at, part in enumerate(parts):
            if not isinstance(value, Mapping):
                group = self.label(".".join(parts[:at]))
                raise LaunchError(f"{group} cannot be {_shown(value)}. Write a JSON object.")
            value = value.get(part)
            if value is None or (isinstance(value, str) and not (value := value.strip())):
                return None
        return value


class OptionGroup(BaseModel):
    """A set of options. Each field is an option or a nested group, described by its docstring."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)

    @classmethod
    @cache
    def options(cls, prefix: str = "") -> tuple[Option, ...]:
        """The options of this group and of its nested groups."""
        options: list[Option] = []
        for name, field in cls.model_fields.items():
            path = prefix + name
            if isinstance(field.default, OptionGroup):
                options += field.default.options(f"{path}.")
                continue
            more = next((mark for mark in field.metadata if isinstance(mark, Also)), Also())
            names = more.names if isinstance(more, Only) else (path, *more.names)
            options.append(Option(path, names, field, TypeAdapter(field.rebuild_annotation())))
        return tuple(options)

    @classmethod
    def given(cls, source: OptionSource) -> dict[str, dict[str, Any]]:
        """Maps the path of each given option to its value under each spelling that was used."""
        found: dict[str, dict[str, Any]] = {}
        problems: list[str] = []
        for option in cls.options():
            for name in option.names:
                if (value := source.get(name)) is not None:
                    try:
                        found.setdefault(option.path, {})[name] = option.type.validate_python(value)
                    except ValidationError as error:
                        problems += explain(error, source.label(name))
        if problems:
            raise LaunchError("\n".join(problems))
        return found

    @classmethod
    def read(cls, source: OptionSource) -> Self:
        given = cls.given(source)
        return cls._from_values({path: next(iter(given[path].values())) for path in given}, "")

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        return cls.read(OptionSource({}, environment))

    @classmethod
    def _from_values(cls, values: dict[str, Any], prefix: str) -> Self:
        own: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.default, OptionGroup):
                own[name] = field.default._from_values(values, f"{prefix}{name}.")
            elif prefix + name in values:
                own[name] = values[prefix + name]
        return cls.model_construct(**own)

    @classmethod
    def overridden(cls, source: OptionSource) -> Iterator[tuple[str, str]]:
        """The spellings that another one overrides with a different value, each with a remark."""
        for values in cls.given(source).values():
            first, *others = values
            for name in others:
                if values[name] != values[first]:
                    yield source.label(name), f" {first} is also set, and takes precedence."


def explain(error: ValidationError, name: str) -> Iterator[str]:
    """A line for each fault in the value of the option `name`."""
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".") + "."
        place = name if name.isupper() else ".".join([name, *map(str, problem["loc"])])
        value = problem["input"]
        if problem["type"] == "literal_error":
            choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "")
            hint = suggestion(str(value), choices.split(", "))
            reason = f"{hint} Choose from: {choices}.".lstrip()
        is_whole = not problem["loc"] and error.title.endswith("Config")  # one of vLLM's classes
        yield (f"{place}: {reason}" if is_whole else f"{place} cannot be {_shown(value)}. {reason}")


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the closest known word. It is empty if none is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def given_keys(config: VllmConfig) -> dict[str, Any]:
    given: Any = config.additional_config
    return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}


def source_of(config: VllmConfig, environment: Mapping[str, str] = os.environ) -> OptionSource:
    keys = given_keys(config)
    if _is_deeper(keys, MOST_LEVELS) or len(str(keys)) > MOST_CHARACTERS:
        raise LaunchError(
            f"{FLAG} is too large. It may have {MOST_CHARACTERS} characters and {MOST_LEVELS} "
            "levels of nesting. Shorten it."
        )
    return OptionSource(keys, environment)


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(part, levels - 1) for part in parts)
