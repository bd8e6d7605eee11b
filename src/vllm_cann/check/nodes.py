"""What a launch asks of its nodes: devices and ports."""

import argparse
from collections import Counter
from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv

from vllm_cann.check.report import ParallelLayout, Port
from vllm_cann.config import kv_transfer, network
from vllm_cann.config.expert_placement import expert_ranks
from vllm_cann.hardware import Chip
from vllm_cann.hardware.devices import VISIBLE_DEVICES, visible_devices

_MOONCAKE_FIRST_PORT = 20000
_MOONCAKE_PORTS_PER_DEVICE = 1000


def layout_of(config: VllmConfig) -> ParallelLayout:
    parallel = config.parallel_config
    return ParallelLayout(
        tensor_parallel_size=parallel.tensor_parallel_size,
        pipeline_parallel_size=parallel.pipeline_parallel_size,
        data_parallel_size=parallel.data_parallel_size,
        expert_parallel_size=expert_ranks(config),
    )


def ports_of(config: VllmConfig, arguments: argparse.Namespace) -> list[Port]:
    """The fixed ports that the launch listens on, over all its nodes."""
    parallel = config.parallel_config
    ports = []
    if not (arguments.headless or arguments.uds):
        ports.append(Port(arguments.port, "API", "--port"))
    if parallel.data_parallel_size_local < parallel.data_parallel_size:
        ports.append(Port(parallel.data_parallel_rpc_port, "DP ranks", "--data-parallel-rpc-port"))
    if parallel.nnodes > 1:
        ports.append(Port(parallel.master_port, "process groups", "--master-port"))
    if kv_transfer.is_ours(config) and (options := kv_transfer.TransferOptions.of(config)).port:
        ports += (Port(number, "KV transfer", options.port_flag) for number in options.ports)
    return ports


def problems(config: VllmConfig, chip: Chip, devices: int, ports: list[Port]) -> Iterator[str]:
    needed = layout_of(config).devices
    if needed > devices:
        yield (
            f"The launch has {needed} ranks, and --devices is {devices}. Lower "
            "--tensor-parallel-size, --data-parallel-size or --pipeline-parallel-size."
        )
    visible = visible_devices(chip.devices_per_node)
    local = _ranks_on_node(config)
    if len(visible) < min(local, chip.devices_per_node):
        yield (
            f"A node has {local} ranks, and {VISIBLE_DEVICES} names {len(visible)} devices. List a "
            "device for each rank."
        )
    ids = config.parallel_config.assigned_physical_gpu_ids or []
    if absent := sorted(set(ids) - set(visible)):
        yield f"--device-ids names {absent}, and a node has {visible}."
    elif 0 < len(ids) < local:
        yield (
            f"A node has {local} ranks, and --device-ids names {len(ids)} devices. List a device "
            "for each rank."
        )
    for number, count in Counter(port.number for port in ports).items():
        flags = " or ".join(port.flag for port in ports if port.number == number)
        if count > 1:
            yield f"Port {number} would be used twice. Change {flags}."
        elif not 0 <= number < 2**16:
            yield f"There is no port {number}. {'Raise' if number < 0 else 'Lower'} {flags}."


def placement_problems(
    config: VllmConfig, chip: Chip, arguments: argparse.Namespace
) -> Iterator[str]:
    """The problems with a launch's placement of ranks on nodes.

    A launch that gives no placement gets a warning.
    """
    parallel = config.parallel_config
    local = _ranks_on_node(config)
    each = chip.devices_per_node
    if local > each and (arguments.data_parallel_size_local or arguments.nnodes > 1):
        flag = _multi_node_flag(config, each)
        yield f"A node has {each} devices, and would get {local} ranks. Use {flag}."
    last = (arguments.data_parallel_start_rank or 0) + parallel.data_parallel_size_local - 1
    if last >= (size := parallel.data_parallel_size):
        yield (
            f"This node would run DP rank {last}, and the last is {size - 1}. Lower "
            "--data-parallel-start-rank or --data-parallel-size-local."
        )


def warnings(config: VllmConfig, chip: Chip, devices: int, ports: list[Port]) -> Iterator[str]:
    each = chip.devices_per_node
    if (needed := layout_of(config).devices) < devices:
        yield f"The launch uses {needed} of the {devices} devices."
    if _ranks_on_node(config) > each:
        yield (
            f"A node has {each} devices, so the launch spans {cdiv(needed, each)} nodes. Start it "
            f"on each node with {_multi_node_flag(config, each)} and the other flags in "
            "docs/clusters.md."
        )
    if (
        kv_transfer.is_ours(config)
        and kv_transfer.TransferOptions.of(config).transport == "mooncake"
    ):
        taken = range(
            _MOONCAKE_FIRST_PORT, _MOONCAKE_FIRST_PORT + _MOONCAKE_PORTS_PER_DEVICE * each
        )
        for flag in dict.fromkeys(port.flag for port in ports if port.number in taken):
            yield (
                f"Mooncake may take any port from {taken.start} to {taken[-1]}. Move {flag} out "
                "of that range."
            )


def _multi_node_flag(config: VllmConfig, each: int) -> str:
    """The flag that puts at most `each` ranks on a node."""
    if (size := config.parallel_config.world_size) > each:
        return f"--nnodes {cdiv(layout_of(config).devices, each)}"
    return f"--data-parallel-size-local {each // size}"


def _ranks_on_node(config: VllmConfig) -> int:
    parallel = config.parallel_config
    if network.is_placed_by_ray(parallel):
        return 0
    return parallel.local_world_size * parallel.data_parallel_size_local
