"""Finds the parallel layouts that fit a given number of devices."""

import argparse
import copy

from vllm.engine.arg_utils import AsyncEngineArgs

from vllm_cann.check.report import Suggestion
from vllm_cann.check.run import check
from vllm_cann.hardware import Chip

_MAX_STAGES = 16
# Resets the flags that place ranks on nodes, since their values suit only the given layout.
_NO_PLACEMENT = {
    **dict.fromkeys(("data_parallel_size_local", "data_parallel_rank", "data_parallel_start_rank")),
    **dict.fromkeys(("data_parallel_external_lb", "data_parallel_hybrid_lb", "headless"), False),
    "nnodes": 1,
    "node_rank": 0,
}


def suggest(given: argparse.Namespace, chip: Chip, devices: int) -> list[Suggestion]:
    """The layouts that use all the devices, with TP within a node and the fewest pipeline stages
    that fit."""
    is_moe = AsyncEngineArgs.from_cli_args(copy.deepcopy(given)).create_model_config().is_moe
    for stages in _divisors(devices, _MAX_STAGES):
        found = []
        for tensor in _divisors(devices // stages, chip.devices_per_node):
            sizes = {
                "tensor_parallel_size": tensor,
                "pipeline_parallel_size": stages,
                "data_parallel_size": devices // stages // tensor,
            }
            has_ep = is_moe and devices > stages
            changes = _NO_PLACEMENT | sizes | {"enable_expert_parallel": has_ep}
            report = check(argparse.Namespace(**vars(given) | changes), chip, devices)
            if report.fits and report.layout:
                flags = [w for k, n in sizes.items() for w in (f"--{k.replace('_', '-')}", str(n))]
                flags += ["--enable-expert-parallel"] * has_ep
                found.append(Suggestion(flags, report.layout, report.kv_cache, report.bound))
        if found:
            return sorted(found, key=_sort_key, reverse=True)
    return []


def _sort_key(suggestion: Suggestion) -> tuple[float, int]:
    """The sort key of a layout.

    Fewer TP ranks win a tie, since the bound leaves out their traffic.
    """
    speed = suggestion.bound.all_requests if suggestion.bound else 0
    return speed, -suggestion.layout.tensor_parallel_size


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]
