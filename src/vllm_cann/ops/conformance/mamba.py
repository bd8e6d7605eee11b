"""Cases for the Mamba operators. A state is checked through the outputs of later steps."""

from collections.abc import Callable
from functools import partial
from math import log10

import numpy as np
import torch
from torch import Tensor

from vllm_cann.ops.conformance.trial import Trial, assert_equal, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.mamba import MambaHeads
from vllm_cann.ops.types import MambaMetadata

# Each step maps a request's block to its query length. The first has prompts, of which one is a
# single token and one is shorter than a convolution. Then come decodes around a chunk, and decodes
# alone.
_STEPS = {3: 2, 1: 131, 6: 1, 4: 64}, {6: 1, 3: 70, 1: 1, 4: 3}, {4: 1, 1: 1, 3: 1, 6: 1}
_REPLAYS = {1: 1, 6: 1, 3: 1}, {3: 1, 4: 1, 6: 1, 1: 1}, {6: 1}
_BLOCKS = 8  # with draft tokens, each of these numbers stands for a run of blocks
_USED = [0, 1, 3, 4, 6]
_GRAPH_REQUESTS = 4

Layer = Callable[[Backend, Tensor, Tensor, MambaMetadata], Tensor]  # given inputs and states


class _Requests:
    """The requests' blocks. Each step accepts another number of a request's tokens."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._rings = np.arange(_BLOCKS * width, dtype=np.int32).reshape(_BLOCKS, width)
        self._steps = 0

    def metadata(
        self, ops: Backend, query_lens: dict[int, int], requests: int, padding_len: int = 0
    ) -> MambaMetadata:
        padding = requests - len(query_lens)
        starts = np.cumsum([0, *query_lens.values(), *[padding_len] * padding], dtype=np.int32)
        blocks = np.pad(self._rings[[*query_lens]], ((0, padding), (0, 0)))
        on_device = partial(torch.tensor, device=ops.device)
        return MambaMetadata(on_device(starts), on_device(blocks), starts)

    def accept(self, query_lens: dict[int, int]) -> None:
        self._steps += 1
        for request, tokens in query_lens.items():
            if tokens <= self.width:
                last = -(request + self._steps) % tokens
                self._rings[request] = np.roll(self._rings[request], -last)

    def decodes(self, query_lens: dict[int, int]) -> dict[int, int]:
        return dict.fromkeys(query_lens, self.width)


def _check_steps(
    trial: Trial,
    layer: Layer,
    inputs: Callable[[int], Tensor],
    initial: Tensor,
    roundings: float,
    drafts: int,
) -> None:
    """Run eager steps with and without padding, then a graph. Unwritten blocks hold NaNs."""
    ops = trial.backend
    reference = trial.reference
    width = 1 + drafts
    requests = _Requests(width)
    initial = initial.expand(_BLOCKS * width, *initial.shape).clone().fill_(torch.nan)
    initial[[block * width for block in _USED]] = 0
    states = initial.to(ops.device, copy=True)
    expected_states = initial.clone()

    def check(out: Tensor, x: Tensor, query_lens: dict[int, int]) -> None:
        num_tokens = sum(query_lens.values())
        batch = requests.metadata(reference, query_lens, len(query_lens))
        expected = layer(reference, x[:num_tokens], expected_states, batch)
        trial.assert_close(out[:num_tokens], expected, roundings)
        require(out.cpu().isfinite().all(), "a padding token's output is not finite")
        requests.accept(query_lens)

    steps = [*zip(_STEPS, (3, 0, 0), strict=True)]
    if drafts:  # all of them beside a prefill, and all of them alone
        steps += (
            (requests.decodes(_REPLAYS[0]) | {4: width + 1}, 2),
            (requests.decodes(_STEPS[2]), 0),
        )
    for query_lens, padding in steps:
        x = inputs(sum(query_lens.values()) + padding)
        batch = requests.metadata(ops, query_lens, len(query_lens) + padding)
        with ops.forward_pass():
            check(layer(ops, guarded(ops, x), states, batch), x, query_lens)

    graph_input = guarded(ops, inputs(_GRAPH_REQUESTS * width))
    padding_len = 0 if ops.graphs_are_ragged or not drafts else width
    batch = requests.metadata(ops, {}, _GRAPH_REQUESTS, padding_len)
    graph = ops.capture(lambda: layer(ops, graph_input, states, batch))
    for query_lens in map(requests.decodes, _REPLAYS):
        x = inputs(len(graph_input))
        new = requests.metadata(ops, query_lens, _GRAPH_REQUESTS, padding_len)
        graph_input.copy_(x)
        batch.query_start_loc.copy_(new.query_start_loc)
        batch.blocks.copy_(new.blocks)
        batch.query_start_loc_np[:] = new.query_start_loc_np
        check(graph.replay(), x, query_lens)
    is_unowned = expected_states.flatten(1).isnan().all(1)
    require(states.cpu()[is_unowned].isnan().all(), "a block that no request owns was written")


def convolve(trial: Trial, width: int, channels: int, has_bias: bool, drafts: int = 0) -> None:
    taps = trial.random(channels, width, scale=0.5).float()
    bias = trial.random(channels).float()
    weights = {
        ops.device: (ops.mamba.pack_taps(taps.to(ops.device)), bias.to(ops.device))
        for ops in (trial.reference, trial.backend)
    }

    def layer(ops: Backend, x: Tensor, conv_state: Tensor, batch: MambaMetadata) -> Tensor:
        taps, bias = weights[ops.device]
        return ops.mamba.convolve(x, taps, bias if has_bias else None, conv_state, batch)

    conv_state = torch.empty(width - 1, channels, dtype=trial.dtype)
    _check_steps(trial, layer, lambda tokens: trial.random(tokens, channels), conv_state, 1, drafts)


def recur(
    trial: Trial,
    is_delta: bool,
    sizes: tuple[int, int, int, int],
    room: float = 1,
    state_type: torch.dtype | None = None,
    keys_repeat: bool = False,
    steepest_rate: float = 10,
    drafts: int = 0,
) -> None:
    key_heads, key_size, heads, size = sizes
    parts = [key_heads * key_size] * 2 + [heads * size, heads, heads]
    # From heads that forget at once, to heads that remember a whole prompt.
    vectors = trial.random(3, heads).float()
    vectors[1] = -torch.logspace(log10(steepest_rate), -2.5, heads)
    weights = {d: vectors.to(d) for d in (trial.backend.device, vectors.device)}
    repeated_key = trial.random(parts[1])

    def inputs(tokens: int) -> Tensor:
        x = trial.random(tokens, sum(parts))
        query, key, _, _, gates = x.split(parts, 1)
        if keys_repeat:
            key.copy_(repeated_key)
            gates.add_(4)
        if not is_delta:  # for results of about 1
            query.mul_(0.1 * key_size**-0.5)
        return x

    def layer(ops: Backend, x: Tensor, ssm_state: Tensor, batch: MambaMetadata) -> Tensor:
        query, key, value, steps, gates = x.split(parts, 1)
        query, key = (v.unflatten(1, (key_heads, -1)) for v in (query, key))
        step_bias, rates, skip = weights[ops.device]
        call = MambaHeads(query, key, value.unflatten(1, (heads, -1)), steps, step_bias, rates)
        if not is_delta:
            return ops.mamba.scan(call, skip, ssm_state, batch)
        return ops.mamba.delta_rule(call, gates, ssm_state, batch).mul(key_size**0.5)

    ssm_state = torch.empty(int(room * heads * size * key_size), dtype=state_type or trial.dtype)
    _check_steps(trial, layer, inputs, ssm_state, 4, drafts)


def split(trial: Trial) -> None:
    widths = 12, 12, 36
    for tokens, groups in (1, 1), (5, 1), (1, 3), (5, 3):
        x = trial.random(tokens, sum(widths))
        parts = trial.backend.mamba.split(x.to(trial.backend.device), widths, groups)
        runs = [
            run.split_with_sizes([width // groups for width in widths], 1)
            for run in x.chunk(groups, 1)
        ]
        for part, *shares in zip(parts, *runs, strict=True):
            assert_equal(part, torch.cat(shares, 1))


def gated_norm(trial: Trial) -> None:
    def compute(ops: Backend, x: Tensor, gate: Tensor, weight: Tensor, first: bool) -> Tensor:
        inputs = guarded(ops, x), guarded(ops, gate), weight.to(ops.device)
        return ops.mamba.gated_norm(*inputs, 1e-2, first)

    for shape, first in ((3, 128), False), ((2, 75), True), ((1, 1536), True):
        x = trial.random(5, *shape, scale=0.3)
        gate = trial.random(5, *shape)
        weight = trial.random(*shape[not first :])
        trial.compare(partial(compute, x=x, gate=gate, weight=weight, first=first))


_scan = partial(recur, is_delta=False)
_delta_rule = partial(recur, is_delta=True)
CHECKS: dict[str, Callable[[Trial], None]] = {
    "convolve": partial(convolve, width=4, channels=640, has_bias=True),
    "convolve-ragged": partial(convolve, width=2, channels=37, has_bias=False),
    "scan": partial(_scan, sizes=(2, 128, 4, 64)),
    "scan-ragged": partial(_scan, sizes=(1, 21, 3, 70), room=1.5, state_type=torch.float32),
    "delta-rule": partial(_delta_rule, sizes=(2, 128, 4, 128), room=2),
    "delta-rule-steep": partial(_delta_rule, sizes=(1, 128, 3, 128), steepest_rate=200),
    "delta-rule-float32": partial(_delta_rule, sizes=(1, 128, 2, 128), state_type=torch.float32),
    "delta-rule-ragged": partial(_delta_rule, sizes=(2, 21, 6, 70), room=1.5),
    "delta-rule-repeated-keys": partial(
        _delta_rule, sizes=(1, 32, 3, 16), state_type=torch.float32, keys_repeat=True
    ),
    "convolve-drafts": partial(convolve, width=4, channels=48, has_bias=True, drafts=3),
    "scan-drafts": partial(_scan, sizes=(1, 21, 3, 16), room=1.5, drafts=2),
    "delta-rule-drafts": partial(
        _delta_rule, sizes=(1, 128, 2, 128), room=2, state_type=torch.float32, drafts=3
    ),
    "delta-rule-many-drafts": partial(_delta_rule, sizes=(1, 128, 1, 128), drafts=10),
    "split": split,
    "gated-norm": gated_norm,
}
