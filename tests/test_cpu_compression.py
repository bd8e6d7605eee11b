"""Bfloat16 weights in 12 bits. They come back bit for bit, and multiply as plain ones do."""

import pytest
import torch

from vllm_cann.backends.cpu import CpuBackend, KernelLibrary, runnable_levels
from vllm_cann.backends.cpu.memory import _HUGE_PAGE

LEVELS = [level for level in runnable_levels() if level != "portable"]


@pytest.fixture(params=LEVELS)
def ops(request):
    return CpuBackend(KernelLibrary.installed(request.param), threads=2)


def random(*shape):
    return (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).bfloat16()


def any_bits(*shape):
    bits = torch.randint(-(2**15), 2**15, shape, generator=torch.Generator().manual_seed(0))
    return bits.short().view(torch.bfloat16)


def same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def used_share(ops, weight):
    used = torch.zeros(1, dtype=torch.int64)
    ops.launch("pack_compressed", torch.empty_like(weight), weight, *weight.shape, used)
    return int(used) / weight.nbytes


def test_every_bit_pattern_comes_back(ops):
    weight = random(4096, 4096)
    weight.view(torch.int16).view(-1)[::256] = torch.arange(-(2**15), 2**15)
    assert used_share(ops, weight) < 0.76
    assert same_bits(ops.unpack_weight(ops.pack_weight(weight)), weight)


@pytest.mark.parametrize("weight", [any_bits(64, 256), random(64, 250), random(16, 64)])
def test_what_does_not_compress_stays_as_it_is(ops, weight):
    assert used_share(ops, weight) == 1
    assert same_bits(ops.unpack_weight(ops.pack_weight(weight)), weight)


@pytest.mark.parametrize("rows", [1, 2, 3, 8, 9, 13, 16, 17, 48, 49, 200])
def test_products_have_the_bits_of_plain_weights(ops, rows):
    weight, x = random(150, 1096), random(rows, 1096)
    weight[::7, ::41] *= 2**12  # exceptions in every panel
    assert used_share(ops, weight) < 0.76
    ops.pack_panels(plain := torch.empty_like(weight), weight)
    expected = ops.linear(x, plain, None, torch.float32)
    assert same_bits(ops.linear(x, ops.pack_weight(weight), None, torch.float32), expected)


def test_a_graph_follows_a_weight_into_and_out_of_compression(ops):
    x, narrow = random(2, 256), random(64, 256)
    wide = narrow * 2.0 ** (torch.arange(256) % 64 - 32).bfloat16()
    assert used_share(ops, narrow) < used_share(ops, wide) == 1
    packed = ops.pack_weight(narrow)
    graph = ops.capture(lambda: ops.linear(x, packed, None))
    for weight in wide, narrow:
        ops.repack_weight(packed, weight)
        assert same_bits(graph.replay(), ops.linear(x, ops.pack_weight(weight), None))


def test_the_unused_quarter_takes_no_memory(ops):
    packed = ops.pack_weight(any_bits(4096, 4096))
    ops.repack_weight(packed, random(4096, 4096))
    # Pages that have been given back read as zeros.
    tail = packed.view(torch.uint8).view(-1)[-3 * _HUGE_PAGE : -_HUGE_PAGE]
    assert not tail.any()
