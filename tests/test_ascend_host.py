"""Finding cards and cores, fitting graphs to streams, and living with torch_npu but no CANN."""

import os
import subprocess
import sys

import pytest
from vllm.config import CUDAGraphMode

from tests.engines import configure
from vllm_cann import LaunchError
from vllm_cann.hardware import CHIPS
from vllm_cann.hardware.cores import cores_near
from vllm_cann.hardware.devices import installed_chip, visible_devices
from vllm_cann.model_runner.capture_sizes import BatchExecutionDescriptor, CaptureSizes

A2, P310 = CHIPS["a2"], CHIPS["310p"]
STREAM_BUDGET = 1800


def host(root, chip, homes, devices, firsts=(), chips_each=1):
    """With a PCI function on each of these lists of cores, and a network card before them.

    `firsts` has each function's first device, as root reads it from the driver.
    """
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
        if number and firsts:
            (folder / "dev_id").write_text(f"{firsts[number - 1]}\n")
            (folder / "davinci_dev_num").write_text(f"{chips_each}\n")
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
    assert visible_devices(8, {"ASCEND_RT_VISIBLE_DEVICES": "2,7 "}) == [2, 7]
    for text in "2, 7", " 2,7", "2 ,7":  # CANN would see one device, or none
        with pytest.raises(LaunchError, match="no spaces"):
            visible_devices(8, {"ASCEND_RT_VISIBLE_DEVICES": text})


class TestCoresNearADevice:
    # A published host with eight A2 cards, in the order of its PCI buses 01, 02, 41, 42 and so on.
    HOMES = ("0-23",) * 2 + ("48-71",) * 2 + ("96-119",) * 2 + ("144-167",) * 2
    DEVICES = 4, 5, 6, 7, 2, 3, 0, 1
    SHARES = tuple([*range(start, start + 12)] for start in (144, 156, 96, 108, 0, 12, 48, 60))

    @pytest.fixture(autouse=True)
    def npu_smi(self, tmp_path, monkeypatch):
        """Puts the only npu-smi on the path, which prints these cores for each card."""
        monkeypatch.setenv("PATH", str(tmp_path))

        def install(homes):
            rows = [f"\t   {'  '.join(f'NPU{card}' for card in homes)}  CPU Affinity"]
            rows += (f"NPU{card}  X  HCCS  {homes[card]}" for card in sorted(homes))
            table = "\n".join([*rows, "", "Legend:", "  X    = Self"])
            (tmp_path / "npu-smi").write_text(f"#!/bin/sh\necho '{table}'\n")
            (tmp_path / "npu-smi").chmod(0o755)

        return install

    def shares(self, root):
        return tuple(cores_near(A2, device, range(192), root) for device in range(8))

    def test_the_driver_says_which_function_a_device_has(self, tmp_path):
        assert self.shares(host(tmp_path, A2, self.HOMES, range(8), self.DEVICES)) == self.SHARES

    def test_other_users_ask_npu_smi_and_nothing_is_guessed(self, tmp_path, npu_smi):
        root = host(tmp_path, A2, self.HOMES, range(8))
        assert not any(self.shares(root))
        npu_smi(dict(zip(self.DEVICES, self.HOMES, strict=True)))
        assert self.shares(root) == self.SHARES

    def test_a_container_has_some_devices_and_some_cores(self, tmp_path):
        root = host(tmp_path, A2, ("0-23", "0-23", "24-35,48-59", "24-35,48-59"), [1, 3], range(4))
        assert cores_near(A2, 1, range(64), root) == list(range(48, 60))
        assert cores_near(A2, 0, range(5), root) == [0, 1, 2, 3, 4]  # too few to split
        assert cores_near(A2, 1, range(5), root) == cores_near(A2, 2, range(64), root) == []

    def test_two_chips_may_share_a_function(self, tmp_path, npu_smi):
        root = host(tmp_path, P310, ["0-7", "8-15"], range(4), firsts=[2, 0], chips_each=2)
        assert cores_near(P310, 1, range(64), root) == [12, 13, 14, 15]
        for file in root.glob("sys/bus/pci/devices/*/dev_id"):
            file.unlink()
        npu_smi({0: "8-15", 1: "0-7"})  # its rows are cards
        assert cores_near(P310, 1, range(64), root) == []


@pytest.mark.parametrize("layers", [28, 48, 94, 1000])
@pytest.mark.parametrize("decode_mode", [CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE])
def test_thinning_fills_the_stream_budget_and_keeps_the_largest_sizes(layers, decode_mode):
    decode = [BatchExecutionDescriptor(decode_mode, size) for size in range(1, 71)]
    mixed = [BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE, size) for size in range(1, 71)]
    kept = CaptureSizes(decode, mixed).within_budget(layers, STREAM_BUDGET)
    assert STREAM_BUDGET - 2 * (layers + 1) < kept.streams(layers) <= STREAM_BUDGET
    assert kept.decode[-1].tokens == kept.mixed[-1].tokens == 70
    assert layers == 1000 or kept.decode[0].tokens == kept.mixed[0].tokens == 1
    assert decode_mode != CUDAGraphMode.FULL or kept.decode == decode


def test_a_model_too_deep_for_one_piecewise_graph_is_refused():
    descs = [BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE, 8)]
    with pytest.raises(LaunchError, match="FULL_DECODE_ONLY"):
        CaptureSizes(descs, descs).within_budget(2000, STREAM_BUDGET)


@pytest.mark.parametrize(
    ("budget", "decode", "mixed", "variants"),
    [
        (1200, [1, 2, 4], [8, 16, 32], (False, True)),
        (1199, [1, 2, 4], [8, 32], (False, True)),
        (600, [1, 2, 4], [], (False, True)),
        (599, [1, 4], [], (False, True)),
        (199, [4], [], (True,)),
        (99, [], [], (False, True)),
    ],
)
def test_graphs_are_dropped_until_their_events_fit(budget, decode, mixed, variants):
    wanted = CaptureSizes(
        [BatchExecutionDescriptor(CUDAGraphMode.FULL, size) for size in (1, 2, 4)],
        [BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE, size) for size in (8, 16, 32)],
        variants=(False, True),
        graph_events=100,
    )
    kept = wanted.within_events(budget)
    assert [[desc.tokens for desc in descs] for descs in (kept.decode, kept.mixed)] == [
        decode,
        mixed,
    ]
    assert kept.variants == variants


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
