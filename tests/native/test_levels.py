"""Which levels are built and chosen, and the check of those that have only been emulated."""

import platform
import re
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.native.builds import ARM_MODELS, ROOT, Build
from tests.native.isolated import IsolatedLibrary, KernelFault
from vllm_cann.backends.cpu import KernelLibrary, runnable_levels
from vllm_cann.backends.cpu.level_check import ONLY_EMULATED, find_fault, first_correct_library
from vllm_cann.errors import LaunchError

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these levels are x86's")


@on_x86
def test_the_levels_agree_with_the_flags_that_linux_lists():
    flags = Path("/proc/cpuinfo").read_text().split()
    telling = {"avx2_vnni": "avx_vnni", "avx512_bf16": "avx512_bf16", "amx": "amx_bf16"}
    found = {flag for level, flag in telling.items() if level in runnable_levels()}
    assert found == set(telling.values()).intersection(flags)


@on_x86
@pytest.mark.long
def test_a_level_that_the_compiler_lacks_is_skipped(tmp_path):
    compiler = tmp_path / "older"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-mamx-*) exit 1;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    command = "cmake", "-S", ROOT, "-B", tmp_path, f"-DCMAKE_CXX_COMPILER={compiler}"
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert re.findall(r"Skipping the (\w+)", result.stderr) == ["amx"]
    installed = (tmp_path / "cmake_install.cmake").read_text()
    assert "libavx2_vnni.so" in installed
    assert "libamx.so" not in installed


@pytest.mark.long
@pytest.mark.parametrize("level", ONLY_EMULATED)
def test_a_correct_level_is_chosen(replayers, level):
    library = replayers.library(Build(level))
    library.kernels.clear()
    assert first_correct_library([level], lambda _: library) is library
    assert library.kernels["linear"]
    assert library.kernels["integer_linear"]


# The bytes of an instruction in the library, and those of one that computes something else.
WRONG_INSTRUCTIONS = {
    "bfloat16": (rb"(\xc4\xe2[\x5a\x52\x4a\x42])\x5c", rb"\1^"),  # TDPBF16PS becomes TDPBSUD
    "w8a8": (rb"(\xc4\xe2[\x5a\x52\x4a\x42])\x5e", rb"\1\\"),  # and the reverse
}


@pytest.mark.long
@pytest.mark.parametrize("product", WRONG_INSTRUCTIONS)
def test_a_faulty_level_gives_way_to_the_next(replayers, tmp_path, log, product):
    *replayer, correct = Build("amx").command(replayers.folder)
    code, count = re.subn(*WRONG_INSTRUCTIONS[product], correct.read_bytes())
    assert count
    (tmp_path / "libamx.so").write_bytes(code)
    with closing(IsolatedLibrary([*replayer, tmp_path / "libamx.so"])) as faulty:

        def load(level):
            return faulty if level == "amx" else KernelLibrary.installed(level)

        assert first_correct_library(["amx", "portable"], load).level == "portable"
        assert f"Not using the amx kernels, as their {product} product differs" in log()
        with pytest.raises(LaunchError, match=r"amx kernels give wrong results.* Unset"):
            first_correct_library(["amx"], load)


@pytest.mark.long
def test_usmmla_runs_except_on_the_kunpeng_920b(replayers, tmp_path):
    def check_without_usmmla(model):
        *replayer, correct = Build("neon_i8mm").command(replayers.folder, ROOT, model)
        code = correct.read_bytes()
        words = np.frombuffer(code, np.uint32, len(code) // 4)
        undefined = np.where(words & 0xFFE0FC00 == 0x4E80AC00, 0, words)
        (tmp_path / "lib.so").write_bytes(undefined.tobytes() + code[words.nbytes :])
        with closing(IsolatedLibrary([*replayer, tmp_path / "lib.so"])) as library:
            return find_fault(library)

    assert check_without_usmmla(ARM_MODELS["neon_i8mm"] + ",midr=0x480fd020") is None
    with pytest.raises(KernelFault, match="with -4"):
        check_without_usmmla(ARM_MODELS["neon_i8mm"])


def test_a_level_whose_rows_depend_on_the_batch_fails_the_check():
    class RoundsOneRowDifferently(KernelLibrary):
        def encode(self, call):
            self.last = call
            return super().encode(call)

        def run(self, tape):
            super().run(tape)
            out = self.last.arguments[0]
            if self.last.kernel == "linear" and len(out) == 1:
                out.view(torch.int32)[0, 0] ^= 1

    assert find_fault(KernelLibrary.installed("portable")) is None
    fault = find_fault(RoundsOneRowDifferently.installed("portable"))
    assert fault == "a row of their bfloat16 product depends on its batch"
