"""Groups of keys in `--additional-config`."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict
from vllm.config import VllmConfig

from vllm_cann.settings.environment import suggestion


class Group(BaseModel):
    """Scripts are full of stale keys, so unknown ones are kept, to be warned about."""

    model_config = ConfigDict(frozen=True, extra="allow")

    def unknown_keys(self) -> Iterator[tuple[str, str]]:
        """Each with the sentence that offers the nearest known key."""
        for key in self.model_extra or ():
            yield key, suggestion(key, self.known_keys(), cutoff=0.85)
        for name in type(self).model_fields:
            if isinstance(group := getattr(self, name), Group):
                yield from ((f"{name}.{key}", hint) for key, hint in group.unknown_keys())

    @classmethod
    def known_keys(cls) -> set[str]:
        return set(cls.model_fields)


def given_keys(config: VllmConfig) -> dict[str, Any]:
    given: Any = config.additional_config
    return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
