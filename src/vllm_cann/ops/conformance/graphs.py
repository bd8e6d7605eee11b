"""Cases for graph capture and replay."""

from collections.abc import Callable

from torch import Tensor

from vllm_cann.ops.conformance.trial import Trial, require


def replay(trial: Trial) -> None:
    """Graphs of two sizes share memory, and see new inputs and repacked weights."""
    ops = trial.backend
    x = trial.random(9, 64).to(ops.device)
    packed = ops.pack_weight(trial.random(128, 64, scale=0.125).to(ops.device))

    def forward(rows: int) -> Tensor:
        hidden = x[:rows]
        for _ in range(3):
            normed, hidden = ops.add_rms_norm(hidden, hidden * 0.5, None, 1e-6)
            hidden = hidden * 0.5 + ops.swiglu(ops.linear(normed, packed, None))
        return hidden

    graphs = {9: ops.capture(lambda: forward(9)), 2: ops.capture(lambda: forward(2))}
    for rows in (9, 2, 9):
        x.copy_(trial.random(9, 64))
        ops.repack_weight(packed, trial.random(128, 64, scale=0.125).to(ops.device))
        trial.assert_close(graphs[rows].replay(), forward(rows))


def graph_break(trial: Trial) -> None:
    """A graph break runs once in each replay, in order with the work around it."""
    ops = trial.backend
    factors: list[int] = []
    x = trial.random(4, 64).to(ops.device)

    def scale_by_call_count(normed: Tensor) -> None:
        factors.append(len(factors) + 1)
        normed.copy_(ops.rms_norm(normed, None, 1e-6) * factors[-1])

    def forward() -> Tensor:
        doubled = x + x
        ops.graph_break(scale_by_call_count, doubled)
        return doubled + x

    graph = ops.capture(forward)
    require(not factors, "a graph break ran during the capture")
    for factor in (1, 2):
        x.copy_(trial.random(4, 64))
        trial.assert_close(graph.replay(), ops.rms_norm(x + x, None, 1e-6) * factor + x)


CHECKS: dict[str, Callable[[Trial], None]] = {"graph-replay": replay, "graph-pause": graph_break}
