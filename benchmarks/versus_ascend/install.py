"""Installs vllm-ascend's wheel into a folder of its own, and gives the variables that select it."""

import os
from pathlib import Path

from benchmarks.servers import LOCAL_ONLY
from tests.upstream.source import install

VERSION = "0.35.0rc1"
_REQUIREMENTS = [
    f"vllm-ascend=={VERSION}",
    "vllm==0.35.0",  # the only release that it runs on
    "triton==3.6.0",  # the stock one, whose interpreter needs no device
    "pandas==3.0.1",
    "python-dateutil==4.0.0",
    "six==1.17.0",
]


def variables(plugin: str, home: Path) -> dict[str, str]:
    """The environment of a process that runs `plugin`, "ours" or "peer", on the simulated A2."""
    common = os.environ | LOCAL_ONLY
    common |= {"VLLM_CANN_DEVICE": "sim-a2", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_LOGGING_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}
    folders = [Path(__file__).parents[2]]
    if plugin == "peer":
        folders.append(install(_REQUIREMENTS))
        common["HOME"] = str(home)  # it writes logs and settings there
        common["VLLM_PLUGINS"] = "ascend,ascend_model"
        common["TRITON_INTERPRET"] = "1"
        common["CUDA_VISIBLE_DEVICES"] = ""  # so that vLLM accepts a Triton without a driver
    return common | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
