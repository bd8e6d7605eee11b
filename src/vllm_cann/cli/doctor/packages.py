"""Checks of the Python packages, from their metadata."""

import platform
import re
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement

from vllm_cann.cli.doctor.findings import Finding, error, warning
from vllm_cann.cli.doctor.host import Host

_PLUGIN = "vllm-cann"
_SHOWN = _PLUGIN, "vllm", "transformers", "torch", "torch-npu"
_BUILT_FOR_TORCH = "torchvision", "torchaudio"
_NO_CANN_PTH = "vllm_cann_no_cann.pth"


def versions(host: Host) -> dict[str, str | None]:
    found = {name: package.version if (package := host.package(name)) else None for name in _SHOWN}
    return {"python": platform.python_version(), **found}


def _requirements(host: Host) -> Iterator[Finding]:
    """Checks the plugin's pinned packages, and their requirements on torch and on one another."""
    if not (ours := host.package(_PLUGIN)):
        yield error(_PLUGIN, f"{_PLUGIN} is not installed, so vLLM cannot find it.", _install(host))
        return
    dependents = [ours]
    seen = set[str]()
    for dependent in dependents:
        for wanted in map(Requirement, dependent.requires or ()):
            name = wanted.name
            package = host.package(wanted.name)
            applies = not wanted.marker or wanted.marker.evaluate({"extra": ""})
            # The install leaves out many of vLLM's requirements. An extra counts once it is there.
            is_needed = applies and (dependent is ours or name == "torch")
            if name in seen or not (is_needed or (package and (applies or dependent is ours))):
                continue
            if package and wanted.specifier.contains(package.version, prereleases=True):
                if dependent is ours and name in _SHOWN:
                    dependents.append(package)
                continue
            seen.add(name)
            has = f"{package.version} is installed" if package else "it is not installed"
            problem = (
                f"{dependent.name} {dependent.version} needs {name}{wanted.specifier}, and {has}."
            )
            report = error if is_needed or name in _BUILT_FOR_TORCH else warning
            yield report(name, problem, _install(host))


def _torch_build(host: Host) -> Iterator[Finding]:
    if not (torch := host.package("torch")):
        return
    fix = _install(host, "torch", *_BUILT_FOR_TORCH)
    source = Path(str(torch.locate_file("torch/version.py")))
    if not source.exists():
        yield error("torch", f"torch is only partly installed: {source} is missing.", fix)
        return
    # The version of PyPI's CUDA build has no suffix in the metadata.
    gpu = re.search(r"""(?m)^(cuda|hip|xpu)\b.*= *['"]""", source.read_text())
    if gpu and host.loads_cann:
        problem = (
            f"torch is a {gpu[1].upper()} build, with which torch_npu aborts when it loads CANN."
        )
        yield error("torch", problem, fix)
    elif not gpu and host.device == "cpu" and not host.loads_cann:
        problem = "torch is the CPU build, on which vLLM's model loader fails without CANN."
        yield error("torch", problem, fix)


def _triton(host: Host) -> Iterator[Finding]:
    names = [name for name in ("triton-ascend", "triton") if host.package(name)]
    module = PathFinder.find_spec("triton", host.import_path)
    fix = f"Run `uv pip uninstall {' '.join(names)}`. vllm-cann uses no Triton."
    if len(names) == 2:
        yield error("triton", "triton and triton-ascend overwrite each other's files.", fix)
    elif names == ["triton"] and host.device == "npu":
        yield error(
            "triton", "triton is for GPUs, and torch_npu would mistake it for triton-ascend.", fix
        )
    elif names:
        yield warning(
            "triton",
            f"{names[0]} is installed, so vLLM may choose Triton kernels that are meant for GPUs.",
            fix,
        )
    elif module and not module.origin:
        folder = next(iter(module.submodule_search_locations or ()))
        problem = "An uninstall left part of Triton behind, which torch will try to import."
        yield error("triton", problem, f"Delete {folder}.")


def plugins(host: Host) -> Iterator[Finding]:
    allowed = host.environment.get("VLLM_PLUGINS")
    for package in Distribution.discover(path=host.import_path):
        points = [point for point in package.entry_points if point.group.startswith("vllm.")]
        active = [point for point in points if allowed is None or point.name in allowed.split(",")]
        name = package.name.replace("_", "-") if points else None
        fix = f"Run `uv pip uninstall {name}`, or leave its plugins out of VLLM_PLUGINS."
        if name == _PLUGIN:
            if hidden := ",".join(point.name for point in points if point not in active):
                problem = f"VLLM_PLUGINS={allowed} hides {_PLUGIN} from vLLM."
                yield error("VLLM_PLUGINS", problem, f"Unset it, or add {hidden} to it.")
        elif name == "vllm-ascend" and active:
            yield error(name, f"{name} patches vLLM, and claims the same platform.", fix)
        elif any(point.group == "vllm.platform_plugins" for point in active):
            yield warning(
                str(name),
                f"{name} is a platform plugin too, and vLLM accepts only one active platform.",
                fix,
            )
    if host.variable("VLLM_TARGET_DEVICE").lower() == "cpu":
        problem = (
            "With VLLM_TARGET_DEVICE=cpu, vLLM uses its own CPU platform instead of vllm-cann."
        )
        yield error("VLLM_TARGET_DEVICE", problem, "Unset it. VLLM_CANN_DEVICE chooses the device.")


def _built_files(host: Host) -> Iterator[Finding]:
    if host.device == "npu" or not (ours := host.package(_PLUGIN)):
        return
    is_cpu = host.device == "cpu"
    for file, purpose, is_needed in (
        ("vllm_cann/_kernels/libportable.so", "holds the CPU kernels", is_cpu),
        ("vllm_cann/_cann/libascendcl.so", "is the simulator's runtime", not is_cpu),
        (_NO_CANN_PTH, "lets torch load without CANN", not host.loads_cann),
    ):
        if not Path(str(ours.locate_file(file))).exists():
            fix = f"{_install(host, _PLUGIN)} The build needs a C++ compiler."
            yield (error if is_needed else warning)(
                _PLUGIN, f"{file} is missing. It {purpose}.", fix
            )


def _install(host: Host, *again: str) -> str:
    command = "uv pip install --torch-backend cpu ." if host.loads_cann else "uv sync"
    flags = "".join(f" --reinstall-package {name}" for name in again)
    return f"In the clone of {_PLUGIN}, run `{command}{flags}`."


CHECKS = _requirements, _torch_build, _triton, plugins, _built_files
