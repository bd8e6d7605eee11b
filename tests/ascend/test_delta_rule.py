"""The delta rule's fused operators: the simulator's limits, and what the back end gives them."""

import numpy as np
import pytest
import torch
import torch_npu

from tests.ascend.valid_calls import ints, noise, place, strided, z
from tests.families.cases import CHIP
from vllm_cann.backends.ascend import AscendBackend
from vllm_cann.ops import MambaMetadata
from vllm_cann.ops.conformance import CASES
from vllm_cann.ops.mamba import MambaHeads, ReferenceMamba
from vllm_cann.simulator.operators.mamba import ChunkGatedDeltaRule, RecurrentGatedDeltaRule

pytestmark = pytest.mark.skipif(CHIP.name == "310p", reason="it has neither operator")

DECODE, PREFILL = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
KEYS = torch.eye(2, 16).bfloat16()[:, None]
VALUES = noise(2, 2, 16).bfloat16()
COMMON = {"query": KEYS, "key": KEYS, "value": VALUES, "beta": z(2, 2).bfloat16() + 0.5}
COMMON |= {"g": torch.full((2, 2), -1.0), "scale": 1.0, "actual_seq_lengths": ints([1, 1])}
STATES = z(2, 2, 16, 16).bfloat16()
VALID = {
    DECODE: COMMON | {"state": STATES, "ssm_state_indices": ints([1, 0])},
    PREFILL: COMMON | {"initial_state": STATES},
}


def call(name, **changes):
    arguments = {key: place(value) for key, value in (VALID[name] | changes).items()}
    results = getattr(torch_npu, name)(**arguments)
    torch.npu.synchronize()
    return results


@pytest.mark.parametrize(
    ("name", "limit", "changes"),
    [
        (DECODE, "state must have one type", {"state": STATES.half()}),
        (DECODE, "as many states as tokens", {"state": STATES[:1]}),
        (DECODE, "only in its first two", {"state": strided(*STATES.shape, dtype=torch.float32)}),
        (DECODE, "g must be from -inf to 0", {"g": torch.ones(2, 2)}),
        (DECODE, "key must be from -1 to 1", {"key": KEYS * 2}),
        (PREFILL, "initial_state must have one type", {"initial_state": STATES.float()}),
        (PREFILL, "beta must be from 0 to 1", {"beta": z(2, 2).bfloat16() + 2}),
    ],
)
def test_a_wrong_call_is_refused(name, limit, changes):
    with pytest.raises(RuntimeError, match=limit):
        call(name, **changes)


def test_a_decode_updates_a_float32_state_with_gaps_in_place(simulator):
    rows = torch.zeros(2, 3, 16, 16).npu()
    with simulator.counting() as counts:
        out = call(DECODE, state=lambda: rows[:, :2], g=torch.full((2, 2), -50.0))
    assert "contiguous" not in counts.kernels
    assert out.cpu().equal(VALUES / 2)
    expected = torch.zeros(2, 3, 16, 16)
    expected[1, :2, :, 0], expected[0, :2, :, 1] = VALUES / 2
    assert rows.cpu().equal(expected)


def test_a_prefill_overflows_below_the_documented_decay():
    out, _ = call(PREFILL, g=torch.tensor([[-1, -1.5], [0, -1]]))
    assert out.cpu().isnan().any(2).tolist() == [[False, True], [False, False]]


@pytest.mark.parametrize("is_later_build", [False, True])
def test_each_build_of_cann_gets_what_it_can_take(simulator, chip, monkeypatch, is_later_build):
    if is_later_build:
        monkeypatch.setattr(ChunkGatedDeltaRule, "lowest_log_decay", -torch.inf)
    else:
        monkeypatch.setattr(RecurrentGatedDeltaRule, "state_types", (torch.bfloat16,))
    backend = AscendBackend(chip, 0, nz_mode=0)
    for case, name in ("delta-rule-steep", PREFILL), ("delta-rule-float32", DECODE):
        with simulator.counting() as counts:
            CASES[case](backend, torch.bfloat16)
        assert (counts.operators[f"npu::{name}"] > 1) == is_later_build  # one call is the trial


@pytest.mark.parametrize(("queue_mode", "warning"), [("0", "CANN refused"), ("2", "not fused for")])
def test_a_prefill_uses_matmuls_if_cann_lacks_the_operator(
    chip, monkeypatch, log, queue_mode, warning
):
    backend = AscendBackend(chip, 0, nz_mode=0)
    monkeypatch.setattr(ChunkGatedDeltaRule, "chips", ChunkGatedDeltaRule.chips._replace(names=()))
    monkeypatch.setenv("TASK_QUEUE_ENABLE", queue_mode)
    CASES["delta-rule-steep"](backend, torch.bfloat16)
    assert warning in log()


def test_a_padded_decode_may_exceed_the_blocks_and_leaves_block_0_zero(simulator, chip):
    def decode(ops, device, tokens):
        query, key, value = noise(3, 4, 1, 128).bfloat16()[:, :tokens].to(device)
        steps, gates = noise(2, 4, 1).bfloat16()[:, :tokens].to(device)
        bias, rates = torch.tensor([[0.0], [-1.0]]).to(device)
        starts, blocks = np.arange(tokens + 1), np.eye(tokens, 1, dtype=np.int32)
        batch = MambaMetadata(ints(starts).to(device), ints(blocks).to(device), starts)
        states = torch.zeros(2, 128 * 128, device=device)
        out = ops.delta_rule(
            MambaHeads(query, key, value, steps, bias, rates), gates, states, batch
        )
        return out.cpu(), states.cpu()

    with simulator.counting() as counts:
        out, states = decode(AscendBackend(chip, 0, nz_mode=0).mamba, "npu", 4)
    expected, expected_states = decode(ReferenceMamba(), "cpu", 1)
    assert counts.operators[f"npu::{DECODE}"] == 2  # with the trial
    assert out.shape == (4, 1, 128) and out.isfinite().all() and not states[0].any()
    torch.testing.assert_close(out[:1], expected, rtol=0.02, atol=1e-4)
    torch.testing.assert_close(states, expected_states, rtol=0.02, atol=0)
