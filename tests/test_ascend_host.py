"""Finding cards and cores, fitting graphs to streams, and living with torch_npu but no CANN."""

import os
import subprocess
import sys

import pytest
from vllm.config import CUDAGraphMode

from tests.engines import configure
from vllm_cann import LaunchError
from vllm_cann.hardware import CHIPS
from vllm_cann.hardware.devices import cores_near, installed_chip, visible_devices
from vllm_cann.model_runner.capture_sizes import (
    STREAM_BUDGET,
    BatchExecutionDescriptor,
    CaptureSizes,
)

A2, P310 = CHIPS["a2"], CHIPS["310p"]


def host(root, chip, homes, devices):
    """With a PCI function on each of these lists of cores, and a network card before them."""
    functions = [(0xA222, "0-3"), *((chip.pci_id, cores) for cores in homes)]
    for number, (pci_id, cores) in enumerate(functions):
        folder = root / f"sys/bus/pci/devices/0000:{number:02x}:00.0"
        folder.mkdir(parents=True)
        for name, text in {
            "vendor": "0x19e5",
            "device": hex(pci_id),
            "local_cpulist": cores,
        }.items():
            (folder / name).write_text(text + "\n")
    (root / "dev").mkdir()
    for name in [*devices, "_manager"]:
        (root / f"dev/davinci{name}").touch()
    return root


@pytest.mark.parametrize("chip", CHIPS.values(), ids=str)
def test_the_chip_is_known_from_the_bus(tmp_path, chip):
    assert installed_chip({}, host(tmp_path, chip, ["0-7"], [0])) is chip


@pytest.mark.parametrize(
    ("soc", "name"), [("ascend910b2c", "a2"), ("Ascend910_9372", "a3"), ("ASCEND310P1", "310p")]
)
def test_soc_version_overrides_the_bus(tmp_path, soc, name):
    assert installed_chip({"SOC_VERSION": soc}, host(tmp_path, A2, ["0-7"], [0])).name == name


@pytest.mark.parametrize("variables", [{}, {"SOC_VERSION": "ascend950"}])
def test_an_unknown_chip_is_refused(tmp_path, variables):
    with pytest.raises(LaunchError, match="Set SOC_VERSION"):
        installed_chip(variables, tmp_path)


def test_visible_devices():
    assert visible_devices(4, {}) == [0, 1, 2, 3]
    assert visible_devices(8, {"ASCEND_RT_VISIBLE_DEVICES": "2, 7"}) == [2, 7]


class TestCoresNearADevice:
    HOMES = ("0-23", "0-23", "24-35,48-59", "24-35,48-59")

    def test_neighbours_split_their_node(self, tmp_path):
        root = host(tmp_path, A2, self.HOMES, range(4))
        shares = [cores_near(A2, device, range(64), root) for device in range(4)]
        assert shares == [list(range(start, start + 12)) for start in (0, 12, 24, 48)]

    def test_a_container_has_some_devices_and_some_cores(self, tmp_path):
        root = host(tmp_path, A2, self.HOMES, [1, 3])
        assert cores_near(A2, 1, range(64), root) == list(range(48, 60))
        assert cores_near(A2, 0, range(5), root) == [0, 1, 2, 3, 4]  # too few to split
        assert cores_near(A2, 1, range(5), root) == cores_near(A2, 2, range(64), root) == []

    def test_two_chips_may_share_a_function(self, tmp_path):
        root = host(tmp_path, P310, ["0-7", "8-15"], range(4))
        assert cores_near(P310, 2, range(64), root) == [8, 9, 10, 11]
        for device in 0, 1:  # in a container, the cards could have one chip each or two
            (root / f"dev/davinci{device}").unlink()
        assert cores_near(P310, 0, range(64), root) == []


@pytest.mark.parametrize("layers", [28, 48, 94, 1000])
@pytest.mark.parametrize("decode_mode", [CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE])
def test_thinning_fills_the_stream_budget_and_keeps_the_largest_sizes(layers, decode_mode):
    decode = [BatchExecutionDescriptor(decode_mode, size) for size in range(1, 71)]
    mixed = [BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE, size) for size in range(1, 71)]
    kept = CaptureSizes(decode, mixed).within_budget(layers)
    assert STREAM_BUDGET - 2 * (layers + 1) < kept.streams(layers) <= STREAM_BUDGET
    assert kept.decode[-1].tokens == kept.mixed[-1].tokens == 70
    assert layers == 1000 or kept.decode[0].tokens == kept.mixed[0].tokens == 1
    assert decode_mode != CUDAGraphMode.FULL or kept.decode == decode


def test_a_model_too_deep_for_one_piecewise_graph_is_refused():
    descs = [BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE, 8)]
    with pytest.raises(LaunchError, match="FULL_DECODE_ONLY"):
        CaptureSizes(descs, descs).within_budget(2000)


def test_npu_without_cann_is_an_error_and_not_a_fall_to_cpu(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_CANN_DEVICE", "npu")
    monkeypatch.setenv("SOC_VERSION", "ascend910b3")
    with pytest.raises(LaunchError, match=r"(?s)torch_npu does not load.*set_env\.sh"):
        configure(tiny("qwen2"))


@pytest.mark.parametrize(
    ("variables", "is_hidden"),
    [
        ({}, True),
        ({"ASCEND_HOME_PATH": "/opt/cann"}, False),
        ({"ASCEND_HOME_PATH": "/opt/cann", "VLLM_CANN_DEVICE": "sim-a2"}, True),
    ],
)
def test_torch_npu_is_hidden_only_where_it_would_break(variables, is_hidden):
    program = "import os, sys; print('torch_npu' in sys.modules)\n"
    program += "print(os.getenv('TORCH_DEVICE_BACKEND_AUTOLOAD'))"
    output = subprocess.check_output(
        [sys.executable, "-c", program], env={"PATH": os.defpath} | variables, text=True, timeout=60
    )
    assert output.split() == (["True", "0"] if is_hidden else ["False", "None"])
