"""The Ascend cards of this host, from the driver's device files and the PCI bus."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from vllm_cann.errors import LaunchError
from vllm_cann.hardware.chips import CHIPS, Chip

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
HCCL_BUFFER_MEGABYTES = 200  # by default
_HUAWEI = 0x19E5


def hccl_buffer_megabytes() -> int:
    given = os.environ.get("HCCL_BUFFSIZE", "").strip()
    return int(given) if given.isdecimal() else HCCL_BUFFER_MEGABYTES


def has_ascend_card(root: Path = Path("/")) -> bool:
    return bool(device_numbers(root))


def chip_on_bus(root: Path = Path("/")) -> Chip | None:
    return next((chip for chip in CHIPS.values() if bus_functions(chip, root)), None)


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
    Even a space ends its list.
    """
    text = environment.get(VISIBLE_DEVICES)
    if text is None:
        return list(range(count))
    entries = text.rstrip().split(",")
    numbers = [int(entry) for entry in entries if entry.isdecimal()]
    if len(numbers) < len(entries) or numbers != sorted(set(numbers)) or numbers[-1] >= count:
        raise LaunchError(
            f"{VISIBLE_DEVICES}={text} is not a valid list of devices. Unset it, or list numbers "
            f"from 0 to {count - 1} in rising order, with commas and no spaces."
        )
    return numbers


def device_count(root: Path = Path("/")) -> int:
    return len(device_numbers(root))


def device_numbers(root: Path = Path("/")) -> list[int]:
    suffixes = (path.name.removeprefix("davinci") for path in root.glob("dev/davinci[0-9]*"))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


@cache
def bus_functions(chip: Chip, root: Path) -> list[Path]:
    def ids(function: Path) -> list[int]:
        return [int((function / name).read_text(), 16) for name in ("vendor", "device")]

    functions = sorted(root.glob("sys/bus/pci/devices/*"))
    return [function for function in functions if ids(function) == [_HUAWEI, chip.pci_id]]
