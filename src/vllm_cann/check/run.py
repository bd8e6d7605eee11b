"""Checks one launch, and fills in its report."""

import argparse
from functools import partial

from vllm.config import VllmConfig

from vllm_cann.check import nodes
from vllm_cann.check.isolation import run_in_fork
from vllm_cann.check.launch import configure
from vllm_cann.check.report import Bound, Report
from vllm_cann.check.stage import DryStage, examine
from vllm_cann.hardware import Chip


def check(arguments: argparse.Namespace, chip: Chip, devices: int, starts: bool = True) -> Report:
    """Without `starts`, only the configuration is checked."""
    blank = Report(chip=chip.name, devices=devices, model=arguments.model)
    outcome = run_in_fork(partial(_fill_report, arguments, chip, starts), blank)
    report = outcome.value
    report.problems = [*dict.fromkeys(report.problems + outcome.problems)]
    report.warnings = [*dict.fromkeys(outcome.warnings + report.warnings)]
    report.fits = not report.problems
    return report


def _fill_report(arguments: argparse.Namespace, chip: Chip, starts: bool, report: Report) -> None:
    config = configure(arguments)
    if not starts:
        return
    layout = nodes.layout_of(config)
    report.ports = nodes.ports_of(config, arguments)
    report.layout = layout
    report.problems += nodes.problems(config, chip, report.devices, report.ports)
    report.problems += nodes.placement_problems(config, chip, arguments)
    report.warnings += nodes.warnings(config, chip, report.devices, report.ports)
    stages = []
    for number in range(report.layout.pipeline_parallel_size):
        outcome = run_in_fork(partial(examine, config, chip, number), DryStage())
        stages.append(outcome.value)
        report.problems += outcome.problems
        report.warnings += outcome.warnings
    report.moe = stages[0].moe
    if not all(stage.memory for stage in stages):
        return
    report.memory = [stage.memory for stage in stages if stage.memory]
    graphs = (stage.graphs for stage in stages if stage.graphs)
    report.graphs = max(graphs, key=lambda stage_graphs: stage_graphs.streams, default=None)
    capacities = [stage.kv_cache for stage in stages if stage.kv_cache]
    if len(capacities) == len(stages):  # vLLM gives every stage the smallest stage's block count
        report.kv_cache = least = min(capacities, key=lambda capacity: capacity.blocks)
        for memory, own in zip(report.memory, capacities, strict=True):
            memory.kv_cache = memory.kv_cache // own.blocks * least.blocks
        if config.model_config.runner_type == "generate":
            report.bound = _bound(config, chip, stages, least.full_length_requests)


def _bound(config: VllmConfig, chip: Chip, stages: list[DryStage], requests: int) -> Bound:
    """Assumes that experts are chosen at random, every draft token is accepted, and only weights
    are read."""
    parallel = config.parallel_config
    model = config.model_config
    chosen = getattr(model.hf_text_config, "num_experts_per_tok", None) or 1
    missed = 1 - chosen / (model.get_num_experts() or chosen)

    def steps_per_second(tokens: float) -> float:
        read = sum(s.dense_bytes + s.expert_bytes * (1 - missed**tokens) for s in stages)
        return float(chip.bandwidth / read)

    width = 1 + config.num_speculative_tokens
    limits = config.scheduler_config
    requests = min(requests, limits.max_num_seqs, limits.max_num_batched_tokens // width)
    requests = max(1, requests) * parallel.data_parallel_size
    together = max(1, requests / len(stages))  # a pipeline has a part of the batch in each stage
    return Bound(
        chip.bandwidth,
        round(width * steps_per_second(1), 1),
        requests,
        round(requests * width * steps_per_second(together), 1),
    )
