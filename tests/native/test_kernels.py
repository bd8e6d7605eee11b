"""Checks the kernels' properties, also under sanitizers, and that planted faults are caught."""

import re
import shutil
from contextlib import closing

import pytest
import torch

from tests.native.builds import ARM_MODELS, ROOT, Build, Replayers
from tests.native.isolated import IsolatedLibrary, KernelFault
from tests.native.properties import PROPERTIES, check
from vllm_cann.backends.cpu import CpuBackend, runnable_levels
from vllm_cann.ops.conformance import CASES

SEEDS = range(14)
MORE_SEEDS = range(120)
MEMORY = "address,undefined"
BEST = runnable_levels()[0]
LEVELS = dict.fromkeys([*runnable_levels(), *ARM_MODELS, "amx"])
IN_CI = [*map(Build, LEVELS), Build(BEST, MEMORY)]
OTHERS = [*(Build(level, MEMORY) for level in LEVELS if level != BEST), Build(BEST, "thread")]


def marked(builds, *names):
    marks = [getattr(pytest.mark, name) for name in names]
    return [pytest.param(build, id=str(build), marks=marks) for build in builds]


@pytest.mark.parametrize("build", [Build(BEST)], ids=str)
def test_properties_reach_every_kernel(backend):
    backend.library.kernels.clear()
    for name in PROPERTIES:
        check(backend, name, SEEDS[:4])
    source = "".join(file.read_text() for file in ROOT.glob("csrc/cpu/*.cpp"))
    assert set(backend.library.kernels) == set(re.findall(r"^KERNEL\((\w+),", source, re.M))


@pytest.mark.parametrize("name", PROPERTIES)
@pytest.mark.parametrize("build", marked(IN_CI, "long") + marked(OTHERS, "long", "rare"))
def test_property_holds(backend, build, name):
    is_installed = not build.sanitizers and build.level in runnable_levels()
    # Installed levels need fewer seeds, because they also run the conformance suite.
    check(backend, name, SEEDS[:6] if is_installed else SEEDS)


@pytest.mark.parametrize("name", PROPERTIES)
@pytest.mark.parametrize("build", marked(IN_CI, "long", "rare"))
def test_property_holds_for_more_seeds(backend, name):
    check(backend, name, MORE_SEEDS)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("build", marked([Build(BEST, MEMORY)], "long", "rare"))
def test_the_conformance_suite_passes_under_sanitizers(backend, case):
    CASES[case](backend, torch.bfloat16)


@pytest.mark.parametrize("build", marked([Build(BEST), Build("neon"), Build(BEST, MEMORY)], "long"))
def test_a_step_outside_a_tensor_is_caught(replayers, build):
    def mean_of_rows(out, x, rows):
        CpuBackend(replayers.library(build), 1).launch("mean", out, 0, x, 0, rows, 5)

    mean_of_rows(out := torch.zeros(3), x := torch.ones(15), 3)
    assert out.tolist() == [1, 1, 1]
    fatal = "heap-buffer-overflow" if build.sanitizers else "ended with -11"
    for arguments, problem in (
        ((out[:2], x, 3), fatal),
        ((out, x[:14], 3), fatal),
        ((torch.zeros(3)[::2], x, 3), "between the rows"),
    ):
        with pytest.raises(KernelFault, match=problem):
            mean_of_rows(*arguments)
    backend = CpuBackend(replayers.library(build), 1)
    with pytest.raises(KernelFault, match=fatal if build.sanitizers else "before a buffer"):
        backend.launch("top_k_top_p", x, 2, -1, 15, None, None)  # its second row starts at -1


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "levels"),
    [
        ("cortex-a72", "neon portable"),
        ("neoverse-n1", "neon_dot neon portable"),
        ("max", "neon_i8mm neon_dot neon portable"),
    ],
)
def test_an_arm_processor_gets_the_levels_that_it_has(replayers, model, levels):
    with closing(IsolatedLibrary(Build("neon").command(replayers.folder, ROOT, model))) as library:
        assert library.runnable_levels == levels.split()


@pytest.mark.long
@pytest.mark.parametrize(("level", "below"), [("neon_dot", "neon"), ("neon_i8mm", "neon_dot")])
def test_a_processor_of_the_level_below_faults(replayers, level, below):
    command = Build(level).command(replayers.folder, ROOT, ARM_MODELS[below])
    with closing(IsolatedLibrary(command)) as library, pytest.raises(KernelFault, match="with -4"):
        check(CpuBackend(library, 1), "every_tile", [0])


# The build; a file, a text in it and its replacement; the property, and how it must fail.
FAULTS = {
    "write-past-a-row": (
        Build(BEST, MEMORY),
        ("quantized.h", "whole, width - column,", "whole, width - column + 1,"),
        ("quantized_linear", "heap-buffer-overflow"),
    ),
    "write-past-scratch": (
        Build(BEST, MEMORY),
        ("sampling.cpp", "take(logits.size + kLanes)", "take(logits.size - 1)"),
        ("sampling", "use-after-poison|unknown-crash"),  # the second, if a vector straddles it
    ),
    "write-past-a-row-on-arm": (
        Build("neon"),
        ("packing.cpp", "table + id * depth, depth)", "table + id * depth, depth + 1)"),
        ("packing", "ended with -11"),
    ),
    "wrong-lane": (
        Build("neon"),
        ("float_dot.h", "fmla %0.4s, %1.4s, %2.4s", "fmla %0.4s, %1.4s, %2.s[0]"),
        ("linear", "not close"),
    ),
    "wrong-pair-of-columns": (
        Build("neon_i8mm"),
        ("mmla.h", "vzip2q_u32(step, next_step)", "vtrn2q_u32(step, next_step)"),
        ("every_tile", "not close"),
    ),
    "tiles-of-unlike-heights": (
        Build("amx"),
        ("amx.h", "at ? lower : upper", "upper"),
        ("tall_tiles", "the heights differ"),
    ),
    "trusting-another-library's-tiles": (
        Build("amx"),
        ("amx.h", "std::memcmp(&wanted, &current, sizeof wanted)", "current.palette == 0"),
        ("linear", "not configured"),
    ),
    "wrong-lane-of-bytes": (
        Build("neon_dot"),
        ("byte_dot.h", "bits_as<int8x16_t>(x)", "vrev16q_s8(bits_as<int8x16_t>(x))"),
        ("every_tile", "not close"),
    ),
}


@pytest.mark.long
@pytest.mark.rare
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    build, (file, right, wrong), (name, problem) = FAULTS[fault]
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    file = tmp_path / "csrc/cpu" / file
    assert right in file.read_text()
    file.write_text(file.read_text().replace(right, wrong))
    with closing(Replayers(tmp_path, tmp_path)) as replayers:
        backend = CpuBackend(replayers.library(build), 1)
        with pytest.raises(AssertionError, match=problem):
            check(backend, name, SEEDS)
