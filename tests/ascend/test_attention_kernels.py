"""The operators around attention: what the simulator takes, and how few of them a layer needs."""

import pytest
import torch
import torch_npu

from tests.ascend.test_simulated_operators import attended, run, written
from tests.ascend.valid_calls import CHUNK, LAST, K, Q, V, ints, paged, place, z
from vllm_cann.backends.ascend import AscendBackend

FUSED = "npu::npu_qkv_rms_norm_rope_cache"


@pytest.fixture
def a_series(chip):
    if chip.name == "310p":
        pytest.skip(f"not a call for the {chip}")


@pytest.fixture
def backend(chip):
    return AscendBackend(chip, 0, nz_mode=1)


def assert_near(found, wanted):
    torch.testing.assert_close(found.cpu().float(), wanted.float(), atol=3e-3, rtol=2e-3)


def call(operator, arguments):
    placed = {name: place(argument) for name, argument in arguments.items()}
    returned = getattr(torch_npu, operator)(**placed)
    torch.npu.synchronize()
    return returned, placed


# What vllm-ascend does on cards


@pytest.mark.usefixtures("a_series")
def test_caches_may_share_their_pages_and_slot_minus_one_is_skipped(simulator):
    pages = z(4, 2, 128, 2, 16).npu()
    caches = {"key_cache": lambda: pages[:, 0], "value_cache": lambda: pages[:, 1]}
    both = torch.stack((paged(K), paged(V)), 1).npu()
    with simulator.counting() as counts:
        run("scatter", caches | {"slot_mapping": ints([130, 7, -1, 384])})
        (output, _), _ = run("paged", {"key": lambda: both[:, 0], "value": lambda: both[:, 1]})
    assert pages.cpu().equal(torch.stack((written(K), written(V)), 1))
    assert_near(output, attended(CHUNK)[0])
    assert "contiguous" not in counts.kernels


@pytest.mark.usefixtures("a_series")
@pytest.mark.parametrize("mask", [{}, {"sparse_mode": 0, "atten_mask": None}])
def test_a_padded_request_without_keys_spoils_only_its_own_result(mask):
    lengths = {"actual_seq_lengths": [1, 2], "actual_seq_lengths_kv": [130, 0]}
    (output, _), _ = run("paged", {"query": Q[LAST]} | lengths | mask)
    assert_near(output[0], attended(LAST)[0][0])
    assert output[1].cpu().isnan().all()


@pytest.mark.usefixtures("a_series")
def test_a_block_size_without_a_table_is_ignored():
    assert_near(run("fresh", {"block_size": 128})[0][0], attended()[0])
