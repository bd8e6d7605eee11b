"""Expert load balancing on Zipf loads: our planner beside vLLM's, from the same placement.

It plans 58 layers of 256 experts on 64 ranks with 64 redundant experts, for loads that follow
Zipf's law with exponent 0.8. A time is the median of five.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks.servers import LOCAL_ONLY
from vllm_cann.eplb.expert_map import default_placement
from vllm_cann.eplb.policy import is_sound, plan, rank_loads

Planner = Callable[[np.ndarray, np.ndarray], np.ndarray]
TOKENS = 10**6  # routed in each layer


def zipf_loads(layers: int, experts: int, exponent: float, seed: int) -> np.ndarray:
    """[layers, experts]. Each layer has its own hot experts."""
    weights = np.arange(1, experts + 1) ** -exponent
    counts = np.rint(TOKENS * weights / weights.sum()).astype(np.int64)
    return np.random.default_rng(seed).permuted(np.tile(counts, (layers, 1)), axis=1)


def vllm_planner() -> Planner:
    """The two steps of its default policy, with one group and one node: its freest setting."""
    os.environ.update(LOCAL_ONLY)
    from vllm.distributed.eplb.policy.default import DefaultEplbPolicy as Policy

    def planner(loads: np.ndarray, current: np.ndarray) -> np.ndarray:
        old, ranks = current.reshape(len(current), -1), current.shape[1]
        weights = loads.astype(np.float32)
        new = Policy.rebalance_experts_hierarchical(weights, old.shape[1], 1, 1, ranks)
        return Policy.preserve_intragpu_slots(new, ranks, old).reshape(current.shape)

    return planner


def imbalance(loads: np.ndarray, placement: np.ndarray) -> str:
    totals = rank_loads(loads, placement)
    ratios = totals.max(axis=1) / totals.mean(axis=1)
    return f"peak/mean {ratios.mean():.3f} (worst layer {ratios.max():.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 58, "experts": 256, "ranks": 64, "redundant": 64, "rounds": 5, "seed": 0}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--exponent", type=float, default=0.8)
    options = parser.parse_args()
    loads = zipf_loads(options.layers, options.experts, options.exponent, options.seed)
    start = default_placement(options.experts, options.ranks, options.redundant)
    current = np.tile(start, (options.layers, 1, 1))
    planners = {"vllm-cann": plan, "vLLM": vllm_planner()}
    plans, seconds = {}, {name: [] for name in planners}
    for _ in range(options.rounds):  # in turns, so that both meet the same noise
        for name, planner in planners.items():
            began = time.perf_counter()
            plans[name] = planner(loads, current)
            seconds[name].append(time.perf_counter() - began)
    print(", ".join(f"{name} {value}" for name, value in vars(options).items()))
    print(f"{'default':10} {imbalance(loads, current)}")
    for name, new in plans.items():
        times = [1000 * value for value in seconds[name]]
        pairs = zip(current, new, strict=True)
        unsound = sum(not is_sound(*pair, options.experts) for pair in pairs)
        print(
            f"{name:10} {imbalance(loads, new)}, moves {(new != current).mean():.0%} of slots, "
            f"{unsound} layers break a rule, "
            f"{statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})"
        )


if __name__ == "__main__":
    main()
