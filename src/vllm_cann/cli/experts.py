"""`vllm-cann experts`: plots the ranks' loads before and after EPLB."""

import argparse
from pathlib import Path

from vllm_cann.errors import LaunchError
from vllm_cann.files import write_for_user

SUMMARY = "plot the ranks' loads before and after expert load balancing"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recording",
        type=Path,
        metavar="RECORDING",
        help="the file that a server wrote to expert_map_record_path",
    )
    parser.add_argument(
        "--layer",
        type=int,
        metavar="N",
        help="show every rank of this layer, counting only MoE layers, from 0 "
        "(default: the busiest rank of every layer)",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE.svg", help="also write the plot to this file"
    )


def run(arguments: argparse.Namespace) -> int:
    from vllm_cann.eplb import plot
    from vllm_cann.eplb.expert_map import read_recording
    from vllm_cann.eplb.policy import rank_loads

    recording = arguments.recording
    layer = arguments.layer
    output = arguments.output
    if output is not None and output.suffix.lower() != ".svg":
        raise LaunchError(f"Cannot write {output}: the plot is an SVG. End --output with .svg.")
    loads, before, after = read_recording(recording)
    if layer is not None and not 0 <= layer < len(loads):
        raise LaunchError(
            f"{recording} has no layer {layer}. Give a --layer from 0 to {len(loads) - 1}: "
            "dense layers are not counted."
        )
    totals = rank_loads(loads, before), rank_loads(loads, after)
    if output is not None:
        write_for_user(output, plot.as_svg(*totals, layer), "--output")
    moved = (before != after)[slice(None) if layer is None else layer]
    print(plot.as_text(*totals, layer))
    print(f"\n{moved.sum()} of {moved.size} slots changed their expert")
    return 0
