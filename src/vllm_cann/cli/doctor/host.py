"""The host as the checks see it."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import Distribution
from pathlib import Path

from vllm_cann.hardware import has_ascend_card

DEVICE = "VLLM_CANN_DEVICE"  # the settings have it too, but need pydantic


@dataclass(frozen=True)
class Host:
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    root: Path = Path("/")
    import_path: list[str] = field(default_factory=lambda: sys.path)

    @property
    def device(self) -> str:
        """The device that the user asked for, even if it is invalid."""
        return self.variable(DEVICE).lower() or ("npu" if has_ascend_card(self.root) else "cpu")

    @property
    def loads_cann(self) -> bool:
        """Whether importing torch loads CANN.

        It may on cpu too, if vllm_cann_no_cann.pth does not hide torch_npu.
        """
        is_there = "ASCEND_HOME_PATH" in self.environment or self.has("/dev/davinci_manager")
        return self.device == "npu" or (self.device == "cpu" and is_there)

    def variable(self, name: str) -> str:
        return self.environment.get(name, "").strip()

    def path(self, name: str) -> Path:
        return self.root / str(Path(name).absolute()).lstrip("/")

    def has(self, name: str) -> bool:
        return os.access(self.path(name), os.F_OK)  # `exists` raises inside a closed folder

    def package(self, name: str) -> Distribution | None:
        found = Distribution.discover(name=name, path=self.import_path)
        return next((package for package in found if package.read_text("METADATA")), None)

    def record(self, name: str) -> dict[str, str]:
        """An installer's `key=value` or `key : value` lines, by keys in lower case."""
        if not os.access(self.path(name), os.R_OK):
            return {}
        lines = re.findall(r"(?m)^(.*?)[=:](.*)$", self.path(name).read_text(errors="replace"))
        return {key.strip().lower(): value.strip() for key, value in lines}

    def library(self, name: str) -> str | None:
        """The path at which the dynamic loader would find a library, or only its name if it is in
        the loader's cache."""
        for folder in filter(None, self.variable("LD_LIBRARY_PATH").split(":")):
            if self.has(f"{folder}/{name}"):
                return f"{folder}/{name}"
        cache = self.path("/etc/ld.so.cache")
        return name if cache.exists() and f"/{name}\0".encode() in cache.read_bytes() else None
