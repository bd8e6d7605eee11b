"""Formats a report as text or as JSON."""

import textwrap
from collections.abc import Iterator
from itertools import groupby

import msgspec

from vllm_cann.check.report import DeviceMemory, Report, Suggestion
from vllm_cann.hardware.chips import CHIPS, GIB

_ROWS = {"weights": "Weights", "activations": "Activations", "graphs": "Graphs"}
_ROWS |= {"other": "Other", "kv_cache": "KV cache"}


def as_json(report: Report) -> str:
    return msgspec.json.format(msgspec.json.encode(report)).decode()


def as_text(report: Report) -> str:
    devices = _count(report.devices, f"simulated {CHIPS[report.chip]} device")
    lines = [f"{report.model} on {devices}", ""]
    if report.memory:
        lines += *_memory(report.memory), ""
    lines += (_entry(name, text) for name, text in _facts(report))
    lines += (_entry("Warning", text) for text in report.warnings)
    lines += (_entry("PROBLEM", text) for text in report.problems)
    lines += "", "The launch fits." if report.fits else "The launch does not fit."
    if report.suggestions:
        lines += "", "Layouts that fit, best first:", *map(_suggestion, report.suggestions)
    elif report.suggestions is not None:
        lines += "", f"No layout of {report.devices} devices fits with the other flags."
    return "\n".join(lines)


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def _entry(name: str, text: str) -> str:
    indents = {"initial_indent": f"{name:10}", "subsequent_indent": " " * 10}
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _memory(stages: list[DeviceMemory]) -> Iterator[str]:
    heads = (f"{f'stage {number}':>9}" for number in range(len(stages)) if len(stages) > 1)
    yield f"{'GiB on each device':20}{''.join(heads)}".rstrip()
    rows = {name: [getattr(stage, key) for stage in stages] for key, name in _ROWS.items()}
    rows["Spare"] = [s.total - sum(getattr(s, key) for key in _ROWS) for s in stages]
    for name, sizes in (rows | {"Total": [stage.total for stage in stages]}).items():
        yield f"  {name:18}{''.join(f'{size / GIB:9.2f}' for size in sizes)}"


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    if layout := report.layout:
        sizes = zip(("TP", "PP", "DP", "EP"), msgspec.structs.astuple(layout), strict=True)
        yield "Layout", ", ".join(f"{name} {size}" for name, size in sizes)
    if cache := report.kv_cache:
        text = f"{cache.tokens:,} tokens in blocks of {cache.block_size}, for each DP rank: "
        requests = _count(cache.full_length_requests, "request")
        yield "KV cache", f"{text}{requests} of {cache.max_model_len:,}"
        if states := cache.state_blocks:
            yield (
                "States",
                f"Each request takes up to {cache.state_bytes / 2**20:,.0f} MiB of the KV cache "
                f"for its Mamba states, at any length: {states} of {cache.blocks:,} blocks.",
            )
    if graphs := report.graphs:
        kinds = ("Decode", graphs.decode_sizes), ("Prefill", graphs.prefill_sizes)
        listed = (f"{kind}: {' '.join(map(str, sizes))} tokens." for kind, sizes in kinds if sizes)
        streams = f"{graphs.streams} of {graphs.stream_budget} streams."
        yield "Graphs", " ".join([f"{graphs.mode}.", *listed, streams])
    elif report.fits:
        yield "Graphs", "None"
    if moe := report.moe:
        limit = f" (MC2 up to {moe.mc2_up_to_tokens} tokens)" if moe.mc2_up_to_tokens else ""
        yield "MoE", f"{moe.prefill} for prefill, {moe.decode} for decode{limit}"
    if report.ports:
        runs = [
            (use, [p.number for p in ps]) for use, ps in groupby(report.ports, lambda p: p.purpose)
        ]
        yield "Ports", "; ".join(f"{_numbers(numbers)} for {use}" for use, numbers in runs)
    if bound := report.bound:
        yield (
            "Bound",
            f"At most {bound.one_request:,.0f} tokens/s for one request, and "
            f"{bound.all_requests:,.0f} for {bound.requests:,} together. This is a bound from "
            f"reading the weights at {bound.bandwidth / 1e9:,.0f} GB/s, and no measured speed.",
        )


def _numbers(ports: list[int]) -> str:
    return ", ".join(map(str, ports if len(ports) < 5 else [*ports[:2], "...", ports[-1]]))


def _suggestion(suggestion: Suggestion) -> str:
    lines = [f"  {' '.join(suggestion.flags)}"]
    if suggestion.bound and suggestion.kv_cache:
        lines.append(
            f"      {suggestion.kv_cache.tokens * suggestion.layout.data_parallel_size:,} tokens "
            f"of KV cache in all; at most {suggestion.bound.all_requests:,.0f} tokens/s, or "
            f"{suggestion.bound.one_request:,.0f} for one request"
        )
    return "\n".join(lines)
