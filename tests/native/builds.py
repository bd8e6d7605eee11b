"""Building the kernels for a test, and the command that replays tapes with them."""

import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.native.isolated import IsolatedLibrary
from vllm_cann.backends.cpu import runnable_levels
from vllm_cann.files import find_built

ROOT = Path(__file__).parents[2]
CROSS_COMPILER = "aarch64-linux-gnu-g++"
QEMU = "qemu-aarch64"
# Each processor model has only its level's instructions, so that any other instruction faults.
# qemu 7 has no such model for i8mm, so there the compiler's flags must keep out later extensions.
ARM_MODELS = {
    "neon": "cortex-a72",
    "neon_dot": "neoverse-n1",
    "neon_i8mm": "max,sve=off,sme=off,pauth=off",
}
# The leak checker cannot run under qemu.
SANITIZER_OPTIONS = "ASAN_OPTIONS=detect_leaks=0", "TSAN_OPTIONS=halt_on_error=1"


@dataclass(frozen=True)
class Build:
    level: str
    sanitizers: str = ""  # empty for the release build

    def __str__(self):
        return "-".join(filter(None, (self.level, *self.sanitizers.split(","))))

    def command(self, folder, source=ROOT, arm_model=None):
        """The replayer's command line. Builds whatever is missing or stale in `folder`."""
        compiler = "c++"
        options = []
        prefix = []
        is_foreign = self.level in ARM_MODELS and platform.machine() != "aarch64"
        if is_foreign:
            compiler = CROSS_COMPILER
            options += ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
        is_lacking = self.level not in runnable_levels()
        if arm_model or (is_lacking and self.level in ARM_MODELS):
            _require_tools(QEMU)
            prefix = [QEMU, "-cpu", arm_model or ARM_MODELS[self.level]]
            prefix += ["-L", "/usr/aarch64-linux-gnu"] if is_foreign else []
            # With 48-bit addresses, qemu runs out of memory listing ASan's shadow pages.
            prefix += ["-R", str(2**39)] if self.sanitizers else []
        _require_tools(compiler)
        flags = []
        if self.sanitizers:
            flags = [f"-fsanitize={self.sanitizers}", "-fno-sanitize-recover=all", "-g1"]
            prefix = ["env", *SANITIZER_OPTIONS, *_fixed_addresses(), *prefix]
        models_amx = is_lacking and self.level == "amx"
        if models_amx and platform.machine() != "x86_64":
            pytest.skip("the model of AMX needs an x86 processor")
        needs_simde = models_amx and "avx512_bf16" not in runnable_levels()
        if needs_simde:
            options.append("-DEMULATED_LEVELS=amx")
            flags.append("-O1")
        elif not self.sanitizers:
            options.append("-DCMAKE_BUILD_TYPE=Release")

        folder = folder / str(self)
        folder.mkdir(exist_ok=True)
        library = find_built("_kernels", f"lib{self.level}.so")
        if self.sanitizers or is_foreign or needs_simde or source != ROOT:
            options += [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS={' '.join(flags)}"]
            library = build_level(self.level, source, folder, options)
        replayer = folder / "replayer"
        code = [Path(__file__).with_name("replayer.cpp")]
        if models_amx:
            code.append(Path(__file__).with_name("amx_model.cpp"))
            flags += ["-O2", "-march=native"]
        if not replayer.exists() or any(replayer.stat().st_mtime < c.stat().st_mtime for c in code):
            _run(compiler, "-std=c++17", *flags, *code, "-o", replayer, "-ldl")
        return [*prefix, replayer, library]


class Replayers:
    """The replayer processes: one for each build, restarted when it has ended."""

    def __init__(self, folder, source=ROOT):
        self.folder = folder
        self._source = source
        self._commands = {}
        self._libraries = {}

    def library(self, build):
        if build not in self._commands:
            self._commands[build] = build.command(self.folder, self._source)
        if build in self._libraries and not self._libraries[build].is_alive:
            self._libraries.pop(build).close()
        if build not in self._libraries:
            self._libraries[build] = IsolatedLibrary(self._commands[build])
        self._libraries[build].forget_calls()
        return self._libraries[build]

    def close(self):
        for library in self._libraries.values():
            library.close()


def build_level(level, source, folder, options):
    _require_tools("cmake")
    _run("cmake", "-S", source, "-B", folder, *options)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
    _run("cmake", "--build", folder, "--target", level, "--parallel", str(jobs))
    return folder / f"lib{level}.so"


def _fixed_addresses():
    """A prefix that turns off ASLR, if allowed. GCC 12's sanitizers can fail under ASLR."""
    prefix = ["setarch", "-R"]
    return [] if subprocess.run([*prefix, "true"], capture_output=True).returncode else prefix


def _require_tools(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{' and '.join(missing)} not found: install cmake, g++-aarch64-linux-gnu and qemu-user"
        )


def _run(*command):
    subprocess.run(command, check=True, timeout=500)
