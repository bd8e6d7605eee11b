"""Every SIMD level against the reference; and faulty back ends, to show that the suite can fail."""

from dataclasses import replace

import pytest
import torch

from tests.native.builds import ARM_MODELS, ROOT, Build, build_level
from tests.native.conftest import replayers  # noqa: F401
from vllm_cann.backends.cpu import CpuBackend, KernelLibrary, runnable_levels
from vllm_cann.config.env import CPU_LEVELS
from vllm_cann.ops import INT8_PER_TOKEN, INT8_STATIC, QuantSpec, QuantSupport, UnsupportedError
from vllm_cann.ops.conformance import CASES, REFERENCE_CASES
from vllm_cann.ops.conformance.quant import FP8_BLOCKS, MXFP4
from vllm_cann.ops.reference import ReferenceBackend

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# A level that this processor lacks runs over SIMDe, unless it needs qemu or AMX's model.
REPLAYED = *ARM_MODELS, "amx"
# SIMDe lacks the one instruction that avx2_vnni adds, so that build shows little for its time.
IF_LACKING = {"avx2_vnni": [pytest.mark.long, pytest.mark.rare]}
LEVELS = [
    pytest.param(level)
    if level in runnable_levels()
    else pytest.param(level, marks=IF_LACKING.get(level, pytest.mark.long))
    for level in CPU_LEVELS
]
# The whole suite takes minutes when it is replayed. In CI, tests/native/ stands in for it.
FOR_THE_SUITE = [
    pytest.param(level, marks=[*usual.marks, pytest.mark.rare])
    if usual.marks and level in REPLAYED
    else usual
    for level, usual in zip(CPU_LEVELS, LEVELS, strict=True)
]


@pytest.fixture(scope="module", params=LEVELS)
def library(request, replayers):  # noqa: F811
    level = request.param
    if level in runnable_levels():
        return lambda: KernelLibrary.installed(level)
    if level in REPLAYED:
        return lambda: replayers.library(Build(level))
    options = [f"-DEMULATED_LEVELS={level}", "-DCMAKE_CXX_FLAGS=-O1"]
    path = build_level(level, ROOT, replayers.folder / f"{level}-simde", options)
    return lambda: KernelLibrary(path)


@pytest.fixture
def backend(library):
    return CpuBackend(library(), threads=3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("library", FOR_THE_SUITE, indirect=True)
def test_level_conforms(backend, case, dtype):
    CASES[case](backend, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_level_converts_every_16_bit_value_as_torch_does(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same = lambda a, b: torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)  # noqa: E731
    assert_same(backend.capture(values.float).replay(), values.float())
    halfway = (values[:-1].double() + values[1:].double()).div(2).float()
    hard = torch.cat([halfway, halfway * 1.000001, halfway * 0.999999, torch.tensor([65520, 1e30])])
    assert_same(backend.capture(lambda: hard.to(dtype)).replay(), hard.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_of_linear_does_not_depend_on_its_batch(backend, dtype):
    x, weight = (
        torch.randn(130, 1200).to(dtype),
        backend.pack_weight(torch.randn(200, 1200).to(dtype)),
    )
    whole = backend.linear(x, weight, None, torch.float32)
    for rows in (1, 2, 5, 16):
        assert torch.equal(backend.linear(x[-rows:], weight, None, torch.float32), whole[-rows:])


def test_sampling_gives_a_valid_token_whatever_the_logits(backend):
    logits = torch.zeros(4, 100)
    logits[0], logits[1], logits[2, 40], logits[3, :99] = (
        torch.nan,
        -torch.inf,
        torch.inf,
        torch.nan,
    )
    k, p = torch.full((4,), 5, dtype=torch.int32), torch.full((4,), 0.5)
    for rows in (logits, backend.top_k_top_p(logits.clone(), k, p)):
        assert backend.argmax(rows).tolist() == [0, 0, 40, 99]
        assert backend.sample(rows, torch.ones(4)).tolist() == [0, 0, 40, 99]


class WindowOffByOne(ReferenceBackend):
    def attention(self, query, key, value, cache, batch, options, out):
        super().attention(query, key, value, cache, batch, replace(options, window=38), out)


class DropsEpsilon(ReferenceBackend):
    def rms_norm(self, x, weight, epsilon):
        return super().rms_norm(x, weight, 0)


class AlwaysRotatesHalves(ReferenceBackend):
    def rope(self, positions, query, key, head_size, table, halves):
        return super().rope(positions, query, key, head_size, table, True)


class WidensTooLate(ReferenceBackend):
    def linear(self, x, packed, bias, dtype=None):
        return super().linear(x, packed, bias, torch.float16).to(dtype or x.dtype)


class WidensItsHeadTooLate(ReferenceBackend):
    def quantized_linear(self, x, packed, dtype=None):
        return super().quantized_linear(x, packed, torch.float16).to(dtype)


class SamplesTooCold(ReferenceBackend):
    def sample(self, logits, draws):
        return super().sample(logits * 1.1, draws)


class FiltersInTheWrongOrder(ReferenceBackend):
    def top_k_top_p(self, logits, k, p):
        return super().top_k_top_p(super().top_k_top_p(logits, None, p), k, None)


class FreezesInputs(ReferenceBackend):
    def capture(self, function):
        result = function()
        return super().capture(lambda: result)


@pytest.mark.parametrize(
    ("faulty", "case"),
    [
        (WindowOffByOne, "attention-window-37"),
        (DropsEpsilon, "norms"),
        (AlwaysRotatesHalves, "rope-neighbours"),
        (WidensTooLate, "linear-float32"),
        (WidensItsHeadTooLate, "head-w8a8"),
        (SamplesTooCold, "sample"),
        (FiltersInTheWrongOrder, "top-k-top-p"),
        (FreezesInputs, "graph-replay"),
    ],
)
def test_the_suite_catches_a_fault(faulty, case):
    CASES[case](ReferenceBackend(), torch.bfloat16)
    with pytest.raises(AssertionError):
        CASES[case](faulty(), torch.bfloat16)


@pytest.mark.parametrize("case", REFERENCE_CASES)
def test_the_reference_has_what_the_back_ends_lack(case):
    REFERENCE_CASES[case](ReferenceBackend(), torch.bfloat16)
    with pytest.raises(UnsupportedError):
        REFERENCE_CASES[case](CpuBackend(KernelLibrary.installed("portable"), 1), torch.bfloat16)


class KeepsFloatActivations(ReferenceBackend):
    def pack_quantized(self, weight, dtype):
        return super().pack_quantized(replace(weight, input_spec=None), dtype)


class ShiftsScales(ReferenceBackend):
    def pack_quantized(self, weight, dtype):
        return super().pack_quantized(
            replace(weight, scales=weight.scales.float().roll(1, 1)), dtype
        )


@pytest.mark.parametrize("faulty", [KeepsFloatActivations, ShiftsScales])
@pytest.mark.parametrize("case", ["fp8-blocks", "mxfp4", "mxfp4-mxfp8"])
def test_the_block_cases_catch_a_fault(faulty, case):
    with pytest.raises(AssertionError, match="not close"):
        REFERENCE_CASES[case](faulty(), torch.bfloat16)


@pytest.mark.parametrize(
    ("weight", "inputs", "support"),
    [
        (QuantSpec("int4", (1, 128)), INT8_PER_TOKEN, QuantSupport.NATIVE),
        (QuantSpec("int8", (1, 64)), INT8_PER_TOKEN, QuantSupport.WEIGHT_ONLY),
        (QuantSpec("int8", (1, 64)), INT8_STATIC, QuantSupport.REFUSE),
        (QuantSpec("int4", (1, 16)), INT8_PER_TOKEN, QuantSupport.REFUSE),
        (QuantSpec("int8", (128, 128)), None, QuantSupport.REFUSE),
        (FP8_BLOCKS, None, QuantSupport.CONVERT),
        (MXFP4, None, QuantSupport.REFUSE),
    ],
)
def test_the_cpu_says_what_it_supports(weight, inputs, support):
    backend = CpuBackend(KernelLibrary.installed("portable"), 1)
    assert backend.quant_support(weight, inputs) is support
