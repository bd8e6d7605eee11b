"""Checks of the device, the driver, CANN and NNAL, from the files that their installers leave."""

import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from vllm_cann.cli.doctor.findings import Finding, error, warning
from vllm_cann.cli.doctor.host import DEVICE, Host
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import CHIPS, Chip, devices

# The CANN that Huawei pairs with the pinned torch-npu, and its driver. No metadata has them.
CANN = "9.2"
DRIVER = "26.0"
_PREFIX = "/usr/local/Ascend"
_OPS_PACKAGES = {"310p": "310p", "a2": "910b", "a3": "A3"}
_SHARED_FILES = "/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc"


def versions(host: Host) -> dict[str, str | None]:
    if not host.loads_cann:
        return {}
    chip = installed_chip(host)
    return {
        "cards": f"{devices.device_count(host.root)} x {chip}" if chip else None,
        "driver": host.record(f"{_driver_folder(host)}/version.info").get("version"),
        "cann": _cann_version(host),
        "nnal": _nnal_version(host),
    }


def settings(host: Host) -> Iterator[Finding]:
    from vllm_cann.config.env import VARIABLES, Settings, suggestion

    # Given npu, the settings would look for the chip on the real root.
    device = "cpu" if host.device == "npu" else host.device
    yield from _refusal("settings", Settings.from_environment, {**host.environment, DEVICE: device})
    for name in sorted(host.environment.keys() - VARIABLES):
        if name.startswith("VLLM_CANN_"):
            fix = f"Unset it.{suggestion(name, VARIABLES)}"
            yield warning(name, f"{name} is not a variable that vllm-cann reads.", fix)


def _devices(host: Host) -> Iterator[Finding]:
    numbers = devices.device_numbers(host.root)
    fix = "Install the driver. In a container, pass each device file with --device."
    if host.device == "npu" and not numbers:
        yield error("devices", "The device is npu, but there is no /dev/davinciN.", fix)
    elif host.device == "npu":
        yield from _refusal("SOC_VERSION", devices.installed_chip, host.environment, host.root)
        files = [*_SHARED_FILES, *(f"/dev/davinci{number}" for number in numbers)]
        if missing := [name for name in files if not host.has(name)]:
            yield error("devices", f"This host lacks {', '.join(missing)}.", fix)
        present = [name for name in files if name not in missing]
        if denied := [
            name for name in present if not os.access(host.path(name), os.R_OK | os.W_OK)
        ]:
            fix = "Join the group that owns these files, usually HwHiAiUser, and log in again."
            yield error("devices", f"This user may not open {', '.join(denied)}.", fix)
    elif not host.variable(DEVICE) and (chip := devices.chip_on_bus(host.root)):
        problem = f"The PCI bus has an {chip}, but there is no /dev/davinciN, so the device is cpu."
        yield warning("devices", problem, fix)
    simulated = CHIPS.get(host.device.removeprefix("sim-"))
    if host.device != "cpu" and (
        count := simulated.devices_per_node if simulated else len(numbers)
    ):
        yield from _refusal(
            devices.VISIBLE_DEVICES, devices.visible_devices, count, host.environment
        )


def _driver(host: Host) -> Iterator[Finding]:
    if host.device != "npu":
        return
    folder = _driver_folder(host)
    library = host.library("libascend_hal.so")
    fix = f"Put {folder}/lib64/driver and {folder}/lib64/common first in LD_LIBRARY_PATH."
    if not library and not host.has(f"{folder}/lib64"):
        fix = (
            "Install the driver. In a container, mount the host's driver folder and "
            "/etc/ascend_install.info."
        )
        yield error("driver", f"There is no driver in {folder}.", fix)
        return
    if not library:
        yield error(
            "driver", "The dynamic loader does not find the driver's libascend_hal.so.", fix
        )
    elif "/devlib" in library:
        yield error("driver", f"{library} is a stub for linking, and hides the driver.", fix)
    if not (version := versions(host)["driver"]):
        fix = f"Make {folder}/version.info readable; in a container, mount it."
        yield warning("driver", "The driver's version is not known.", fix)
    elif _major_minor(version) < _major_minor(DRIVER):
        problem = f"The driver is {version}, but CANN {CANN} is released for driver {DRIVER}."
        yield warning("driver", problem, f"Install driver and firmware {DRIVER} or later.")


def _cann(host: Host) -> Iterator[Finding]:
    if not host.loads_cann:
        return
    home = host.variable("ASCEND_HOME_PATH")
    script = _set_env(host, "cann", "ascend-toolkit")
    fix = (
        f"Run `source {script}`." if script else f"Install CANN {CANN}, and source its set_env.sh."
    )
    for name in "ASCEND_HOME_PATH", "ASCEND_OPP_PATH":
        if not (folder := host.variable(name)) or not host.has(folder):
            state = f"is {folder}, which does not exist" if folder else "is not set"
            yield error("cann", f"{name} {state}, so torch_npu will not load.", fix)
            return
    version = _cann_version(host)
    ops = _cann_record(host, "ops")
    if not version:
        yield warning("cann", f"{home} has no record of the toolkit's version.", fix)
    elif _major_minor(version) != _major_minor(CANN):
        report = error if _major_minor(version) < _major_minor(CANN) else warning
        problem = f"CANN is {version}, but the pinned torch-npu is built for {CANN}."
        yield report("cann", problem, f"Install the toolkit and ops of CANN {CANN}.")
        return
    chip = installed_chip(host)
    wanted = f"Ascend-cann-{_OPS_PACKAGES[chip.name] if chip else 'CHIP'}-ops"
    install = f"Install {wanted} {version or CANN}."
    if not host.library("libascendcl.so"):
        yield error("cann", "The dynamic loader does not find libascendcl.so.", fix)
    elif not host.library("libhccl.so"):
        yield error(
            "cann",
            "The dynamic loader does not find libhccl.so, which is in CANN's ops package.",
            install,
        )
    name = ops.get("package_name", wanted)
    ops_version = ops.get("version", version)
    if chip and name.lower() != wanted.lower():
        yield error("cann", f"{name} has no kernels for the {chip}.", install)
    elif version and ops_version != version:
        yield warning("cann", f"{name} is {ops_version}, but the toolkit is {version}.", install)


def _nnal(host: Host) -> Iterator[Finding]:
    chip = installed_chip(host) if host.device == "npu" else None
    if chip is None or chip.attention != "atb":
        return
    library = host.library("libatb.so")
    version = _nnal_version(host)
    script = _set_env(host, "nnal/atb")
    install = f"Install NNAL {CANN}, and source its atb/set_env.sh."
    fix = f"Run `source {script} --cxx_abi=1`." if script else install
    if not library:
        yield error("nnal", "The dynamic loader does not find libatb.so. Attention needs it.", fix)
    elif "cxx_abi_0" in library:
        problem = f"{library} is built for a different C++ ABI than torch."
        yield error("nnal", f"{problem} Attention needs this library.", fix)
    elif version and _major_minor(version) != _major_minor(CANN):
        yield error("nnal", f"NNAL is {version}. Attention needs NNAL {CANN}.", install)


def _device_addresses(host: Host) -> Iterator[Finding]:
    if host.device != "npu" or not host.package("mooncake-transfer-engine-npu"):
        return
    tool = f"{_driver_folder(host)}/tools/hccn_tool"
    if not (host.has("/etc/hccn.conf") or host.has(tool)):
        problem = f"Mooncake reads the devices' addresses from /etc/hccn.conf or {tool}."
        fix = "In a container, mount the host's /etc/hccn.conf."
        yield warning("mooncake", f"{problem} This host has neither.", fix)


def _refusal(subject: str, check: Callable[..., object], *arguments: object) -> Iterator[Finding]:
    try:
        check(*arguments)
    except LaunchError as refusal:
        problem, _, fix = str(refusal).partition(". ")
        yield error(subject, f"{problem}.", fix)


def installed_chip(host: Host) -> Chip | None:
    with suppress(LaunchError, OSError, ValueError):  # `_devices` reports it
        return devices.installed_chip(host.environment, host.root)
    return None


def _driver_folder(host: Host) -> str:
    prefix = host.record("/etc/ascend_install.info").get("driver_install_path_param", _PREFIX)
    return f"{prefix}/driver" if host.has(f"{prefix}/driver") else f"{_PREFIX}/driver"


def _cann_record(host: Host, package: str) -> dict[str, str]:
    home = host.variable("ASCEND_HOME_PATH")
    return host.record(f"{home}/{platform.machine()}-linux/ascend_{package}_install.info")


def _cann_version(host: Host) -> str | None:
    """The toolkit's version, or else the one that CANN's runtime reports as its own."""
    runtime = f"{host.variable('ASCEND_HOME_PATH')}/share/info/runtime/version.info"
    return (_cann_record(host, "toolkit") or host.record(runtime)).get("version")


def _nnal_version(host: Host) -> str | None:
    home = host.variable("ATB_HOME_PATH")  # it ends in atb/cxx_abi_N
    return host.record(f"{home}/../../version.info").get("ascend-cann-atb") if home else None


def _set_env(host: Host, *folders: str) -> str | None:
    prefixes = _PREFIX, f"{host.variable('HOME')}/Ascend"
    scripts = (f"{prefix}/{folder}/set_env.sh" for prefix in prefixes for folder in folders)
    return next(filter(host.has, scripts), None)


def _major_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


CHECKS = settings, _devices, _driver, _cann, _nnal, _device_addresses
