"""The Ascend cards of this host, from the driver's device files and the PCI bus."""

import os
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from vllm_cann.errors import LaunchError
from vllm_cann.hardware.chips import CHIPS, Chip

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
HCCL_BUFFER_MEGABYTES = 200  # by default
_HUAWEI = 0x19E5
_MIN_CORES = 4  # for the worker, torch_npu's launch queue and CANN's own threads


def hccl_buffer_megabytes() -> int:
    given = os.environ.get("HCCL_BUFFSIZE", "").strip()
    return int(given) if given.isdecimal() else HCCL_BUFFER_MEGABYTES


def has_ascend_card(root: Path = Path("/")) -> bool:
    return bool(device_numbers(root))


def chip_on_bus(root: Path = Path("/")) -> Chip | None:
    return next((chip for chip in CHIPS.values() if _bus_functions(chip, root)), None)


def installed_chip(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Chip:
    """This host's chip, found without torch_npu, which would bind the process to a device before
    vLLM has chosen one."""
    soc = environment.get("SOC_VERSION", "").strip().lower()
    named = (chip for chip in CHIPS.values() if soc.startswith(chip.soc_names[-1].lower()))
    if found := next(named, None) if soc else chip_on_bus(root):
        return found
    known = ", ".join(chip.soc_names[0].lower() for chip in CHIPS.values())
    problem = f"SOC_VERSION={soc} is not an" if soc else "The PCI bus shows no"
    raise LaunchError(
        f"{problem} Ascend 310P, A2 or A3. Set SOC_VERSION to the card's chip, such as {known}. "
        "Without a card, set VLLM_CANN_DEVICE to cpu or sim-a2."
    )


def visible_devices(count: int, environment: Mapping[str, str] = os.environ) -> list[int]:
    """The visible ones among a host's `count` devices.

    A bad entry is refused, since CANN silently drops all that follows it.
    """
    text = environment.get(VISIBLE_DEVICES)
    if text is None:
        return list(range(count))
    entries = [entry.strip() for entry in text.split(",")]
    numbers = [int(entry) for entry in entries if entry.isdecimal()]
    if len(numbers) < len(entries) or numbers != sorted(set(numbers)) or numbers[-1] >= count:
        raise LaunchError(
            f"{VISIBLE_DEVICES}={text} is not a valid list of devices. Unset it, or list numbers "
            f"from 0 to {count - 1} in rising order, with commas."
        )
    return numbers


def device_count(root: Path = Path("/")) -> int:
    return len(device_numbers(root))


def cores_near(
    chip: Chip, device: int, allowed: Collection[int], root: Path = Path("/")
) -> list[int]:
    """A device's share of the allowed cores on its NUMA node, or none if that is not known.

    `device` counts the device files, of which a container may have only some. The driver is taken
    to number devices in the order of their PCI addresses.
    """
    numbers = device_numbers(root)
    functions = _bus_functions(chip, root)
    cpu_lists = [(function / "local_cpulist").read_text().strip() for function in functions]
    if chip.features.two_chips_per_card:
        # A 300I Duo has two chips behind one function. Only a whole host's files show that.
        chips_each = len(numbers) // max(1, len(cpu_lists))
        if numbers != list(range(chips_each * len(cpu_lists))):
            return []
        cpu_lists = [cpu_list for cpu_list in cpu_lists for _ in range(chips_each)]
    if device >= len(numbers) or numbers[device] >= len(cpu_lists):
        return []
    own = numbers[device]
    cores = [core for core in _parse_cores(cpu_lists[own]) if core in allowed]
    neighbours = [number for number, cpu_list in enumerate(cpu_lists) if cpu_list == cpu_lists[own]]
    share = len(cores) // len(neighbours)
    place = neighbours.index(own)
    if share >= _MIN_CORES:
        return cores[place * share : (place + 1) * share]
    return cores if len(cores) >= _MIN_CORES else []


def device_numbers(root: Path = Path("/")) -> list[int]:
    suffixes = (path.name.removeprefix("davinci") for path in root.glob("dev/davinci[0-9]*"))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


@cache
def _bus_functions(chip: Chip, root: Path) -> list[Path]:
    def ids(function: Path) -> list[int]:
        return [int((function / name).read_text(), 16) for name in ("vendor", "device")]

    functions = sorted(root.glob("sys/bus/pci/devices/*"))
    return [function for function in functions if ids(function) == [_HUAWEI, chip.pci_id]]


def _parse_cores(text: str) -> list[int]:
    bounds = [part.split("-") for part in text.split(",") if part]
    return [core for ends in bounds for core in range(int(ends[0]), int(ends[-1]) + 1)]
