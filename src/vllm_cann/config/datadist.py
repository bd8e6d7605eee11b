"""Checks that a launch with the LLMDataDist transport has its module and its rank table entries."""

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from vllm.config import VllmConfig

from vllm_cann.config import Settings, network
from vllm_cann.config.kv_transfer import (
    TABLE_VARIABLE,
    TCP_FIX,
    TransferOptions,
    TransferVariables,
    is_ours,
)
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip
from vllm_cann.hardware import devices as cards
from vllm_cann.hardware.rank_table import LISTS, Entry, read_table


def is_used(config: VllmConfig) -> bool:
    return is_ours(config) and TransferOptions.of(config).transport == "datadist"


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if not is_used(config) or chip is None or not chip.features.datadist:
        return  # `kv_transfer.problems` refuses a device without LLMDataDist
    options = TransferOptions.of(config)
    parallel = config.parallel_config
    is_dry_run = Settings.from_environment().is_dry_run
    if not is_dry_run and find_spec("llm_datadist") is None:
        yield f"CANN's llm_datadist module is missing. Source CANN's set_env.sh, or {TCP_FIX}."
    if options.is_producer and options.is_consumer:
        yield (
            "LLMDataDist does not support kv_both, because a rank table gives each device one "
            "role. Set kv_role to kv_producer or kv_consumer."
        )
        return
    if is_dry_run and _table_is_elsewhere():
        return
    try:
        if (
            is_dry_run
            or network.is_placed_by_ray(parallel)
            or not parallel.data_parallel_size_local
        ):
            _entries_of_role(options)  # the workers are elsewhere, and check their own
            return
        visible = cards.visible_devices(len(_device_numbers()))
        devices = parallel.assigned_physical_gpu_ids or visible
        # Among DP ranks, it is not yet known which of the devices each will take.
        if parallel.data_parallel_size == 1 and not parallel.get_local_gpu_index(0):
            devices = devices[: parallel.local_world_size]
        needed = min(len(devices), parallel.local_world_size * parallel.data_parallel_size_local)
        _entries_for(options, devices, needed, network.own_address(parallel))
    except LaunchError as error:
        yield str(error)


def remarks(config: VllmConfig) -> Iterator[str]:
    if Settings.from_environment().is_dry_run and is_used(config) and _table_is_elsewhere():
        yield (
            f"The rank table {os.environ[TABLE_VARIABLE]} does not exist on this host, so it is "
            "not checked."
        )


def _table_is_elsewhere() -> bool:
    path = TransferVariables.from_environment().rank_table
    return path is not None and not path.exists()


def own_entry(options: TransferOptions, index: int) -> Entry:
    """The rank table entry of the visible device with this index."""
    return _entries_for(options, [cards.visible_devices(len(_device_numbers()))[index]], 1)[0]


def _entries_for(
    options: TransferOptions, devices: Sequence[int], needed: int, address: str = ""
) -> list[Entry]:
    """`address` is what VLLM_HOST_IP is going to be, if it is unset."""
    path, key, entries = _entries_of_role(options)
    hosts = [options.host] if options.host != "127.0.0.1" else [address or options.host]
    hosts += filter(None, map(os.environ.get, ("VLLM_HOST_IP", "HCCL_IF_IP")))
    listed = dict.fromkeys(entry.server_id for entry in entries)
    if (host := next((host for host in hosts if host in listed), None)) is None:
        raise LaunchError(
            f"The {key} of {path} has no entry whose server_id is {hosts[0]}, this host's address. "
            f"The list has the hosts {', '.join(listed)}. Set VLLM_HOST_IP to one of them, or "
            "check kv_role."
        )
    numbers = _device_numbers()
    by_number = {entry.device_id: entry for entry in entries if entry.server_id == host}
    found = [by_number[n] for at, n in enumerate(numbers) if at in devices and n in by_number]
    if len(found) < needed:
        usable = ",".join(str(numbers.index(n)) for n in sorted(by_number) if n in numbers)
        raise LaunchError(
            f"The {key} of {path} has device_id {sorted(by_number)} for {host}, which covers "
            f"{len(found)} of the {needed} devices needed among {[*devices]}. Write another table"
            + (f", or set {cards.VISIBLE_DEVICES}={usable}." if usable else ".")
        )
    return found


def _entries_of_role(options: TransferOptions) -> tuple[Path, str, list[Entry]]:
    if (path := TransferVariables.from_environment().rank_table) is None:
        raise LaunchError(
            "LLMDataDist needs a rank table. Write one with `vllm-cann ranktable` and set "
            f"{TABLE_VARIABLE} to its path, or {TCP_FIX}."
        )
    table = read_table(path)
    chip = Settings.from_environment().chip
    key = LISTS[0] if options.is_producer else LISTS[1]
    entries = table.prefill if options.is_producer else table.decode
    if chip and chip.features.super_pods != (entries[0].super_pod_id is not None):
        raise LaunchError(
            f"In {path}, {key}[0] has {'no' if chip.features.super_pods else 'a'} super_pod_id, so "
            f"the table is not for the {chip}. Write the table on these hosts, with `vllm-cann "
            "ranktable`."
        )
    return path, key, entries


def _device_numbers() -> list[int]:
    """The driver's device numbers, which rank tables use.

    A container may see only some devices, and counts those from 0.
    """
    settings = Settings.from_environment()
    assert settings.chip is not None
    files = [] if settings.is_simulated else cards.device_numbers()
    return files or [*range(settings.chip.devices_per_node)]
