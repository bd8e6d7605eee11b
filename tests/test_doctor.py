"""`vllm-cann doctor`, on hosts and installs that are made of files in a folder."""

import json
import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from vllm_cann.cli import COMMANDS
from vllm_cann.cli.doctor import examine
from vllm_cann.cli.doctor.ascend import CANN
from vllm_cann.cli.doctor.host import Host

ASCEND = "/usr/local/Ascend"
HOME, DRIVER, ATB = f"{ASCEND}/cann", f"{ASCEND}/driver", f"{ASCEND}/nnal/atb/latest"
TOOLKIT, OPS = (
    f"{HOME}/{platform.machine()}-linux/ascend_{name}_install.info" for name in ("toolkit", "ops")
)
LIBRARIES = f"{HOME}/lib64:{DRIVER}/lib64/driver:{ATB}/atb/cxx_abi_1/lib"
CARD = "/sys/bus/pci/devices/0000:c1:00.0"
PLATFORM = "[vllm.platform_plugins]\n{} = module:function"


def package(name, version, *requirements, points=""):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requirements)]
    folder = f"/site/{name.replace('-', '_')}-0.dist-info"
    return {f"{folder}/METADATA": "\n".join(lines), f"{folder}/entry_points.txt": points}


# The pins are not the real ones, so a second list of them in the doctor would show.
LAPTOP = {
    **package(
        *("vllm-cann", "0.1", "vllm==1.5", "torch-npu==3.1", 'ray==4; extra == "ray"'),
        points=metadata.distribution("vllm-cann").read_text("entry_points.txt"),
    ),
    **package("vllm", "1.5+empty", "torch==3.1", "torchvision==0.9", "flashinfer", "numba<2"),
    **package("torch-npu", "3.1", "torch==3.1.*"),
    **package("torch", "3.1"),
    "/site/torch/version.py": "cuda: Optional[str] = '13.0'\nhip: Optional[str] = None",
    "/site/vllm_cann/_kernels/libportable.so": "",
    "/site/vllm_cann/_cann/libascendcl.so": "",
    "/site/vllm_cann_no_cann.pth": "",
}
CPU_TORCH = {"/site/torch/version.py": "__version__ = '3.1+cpu'\ncuda: Optional[str] = None"}
A2_ON_BUS = {f"{CARD}/vendor": "0x19e5", f"{CARD}/device": "0xd802"}
SERVER = {
    **LAPTOP,
    **CPU_TORCH,
    **A2_ON_BUS,
    **{f"/dev/{n}": "" for n in ("davinci2", "davinci3", "davinci_manager", "devmm_svm")},
    "/dev/hisi_hdc": "",
    f"{DRIVER}/version.info": "Version=26.0.rc1\nascendhal_version=7.35.23\n",
    f"{DRIVER}/lib64/driver/libascend_hal.so": "",
    TOOLKIT: "package_name=Ascend-cann-toolkit\nversion=9.2.0\ninnerversion=V100R001C25\n",
    OPS: "package_name=Ascend-cann-910b-ops\nversion=9.2.0\n",
    **{f"{HOME}/{n}": "" for n in ("set_env.sh", "opp/a", "lib64/libascendcl.so")},
    f"{HOME}/lib64/libhccl.so": "",
    f"{ASCEND}/nnal/atb/set_env.sh": "",
    f"{ATB}/version.info": "    Ascend-cann-atb : 9.2.0\n    Ascend-cann-atb Version : 9.2.0.B1\n",
    **{f"{ATB}/atb/cxx_abi_{abi}/lib/libatb.so": "" for abi in (0, 1)},
    "ASCEND_HOME_PATH": HOME,
    "ASCEND_OPP_PATH": f"{HOME}/opp",
    "ATB_HOME_PATH": f"{ATB}/atb/cxx_abi_1",
    "LD_LIBRARY_PATH": LIBRARIES,
}
P310 = {**SERVER, f"{CARD}/device": "0xd500", OPS: "package_name=Ascend-cann-310p-ops"}
SIMULATED = {**LAPTOP, "VLLM_CANN_DEVICE": "sim-a2"}
AIV = {"HCCL_OP_EXPANSION_MODE": "AIV"}
MOONCAKE = package("mooncake-transfer-engine-npu", "1")


def build(root, parts):
    """Keys are files or variables. None leaves out all that start with its key."""
    gone = tuple(name for name, text in parts.items() if text is None)
    kept = {name: text for name, text in parts.items() if not name.startswith(gone)}
    for name in [name for name in kept if name.startswith("/")]:
        (root / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        (root / name[1:]).write_text(kept.pop(name))
    return Host(kept, root, [str(root.absolute() / "site")])


def said(host):
    return [f"{one.severity}: {one.problem} {one.fix}" for one in examine(host)[1]]


@pytest.mark.parametrize(
    "parts",
    [
        LAPTOP,
        SIMULATED | CPU_TORCH,
        SERVER,
        P310,
        P310 | {"HCCL_RDMA_TIMEOUT": "24"},
        SERVER | {TOOLKIT: None, f"{HOME}/share/info/runtime/version.info": "Version=9.2.0"},
        SERVER | AIV | {"HCCL_EXEC_TIMEOUT": "0.05", "HCCL_RDMA_TC": "132"},
        SERVER | MOONCAKE | {"/etc/hccn.conf": ""},
        SERVER | MOONCAKE | {f"{DRIVER}/tools/hccn_tool": ""},
        SERVER | {"VLLM_CANN_DEVICE": "cpu"},
        SERVER | {"VLLM_CANN_STALL_TIMEOUT_SECONDS": "0"},
        SERVER | {"VLLM_CANN_DEVICE": "sim-a3"},
        SERVER | {"ASCEND_RT_VISIBLE_DEVICES": "0,1", "/site/vllm_cann/": None},
        SERVER | {"HCCL_SOCKET_IFNAME": "absent,l", "GLOO_SOCKET_IFNAME": "lo"},
        SERVER | {"HCCL_SOCKET_IFNAME": "^=l", "HCCL_IF_IP": "127.0.0.1", "HCCL_EXEC_TIMEOUT": "0"},
        SERVER
        | {
            "LD_LIBRARY_PATH": LIBRARIES.replace(DRIVER, "/absent"),
            "/etc/ld.so.cache": f"\0{DRIVER}/lib64/driver/libascend_hal.so\0",
        },
        LAPTOP | {"HCCL_IF_IP": "nonsense", "http_proxy": "p", "NO_PROXY": "localhost, 127.0.0.1"},
        LAPTOP
        | package("vllm_ascend", "1", points=PLATFORM.format("ascend"))
        | {"VLLM_PLUGINS": "cann,cann_models"},
    ],
)
def test_a_sound_host_has_no_findings(tmp_path, parts):
    assert said(build(tmp_path, parts)) == []


FAULTS = [
    # Packages
    (SERVER, package("vllm", "1.4", "torch==2"), "error", "vllm==1.5, and 1.4 is installed"),
    (SERVER, package("torch", "3.2+cpu"), "error", "vllm 1.5+empty needs torch==3.1, and 3.2"),
    (SERVER, package("torch-npu", "3.0"), "error", "`uv pip install --torch-backend cpu .`"),
    (LAPTOP, {"/site/torch-0": None}, "error", "torch==3.1, and it is not installed"),
    (LAPTOP, {"/site/torch_npu": None}, "error", "`uv sync`"),
    (LAPTOP, {"/site/vllm_cann-0": None}, "error", "vllm-cann is not installed"),
    (LAPTOP, package("torchvision", "0.8"), "error", "torchvision==0.9"),
    (LAPTOP, package("numba", "2.1"), "warning", "numba<2"),
    (LAPTOP, package("ray", "3"), "warning", "ray==4"),
    (LAPTOP, package("torch-npu", "3.1", "!"), "warning", "The check of requirements failed"),
    (LAPTOP, {"/site/torch/": None}, "error", "partly installed"),
    (LAPTOP, CPU_TORCH, "error", "torch is the CPU build"),
    (SERVER, LAPTOP, "error", "torch is a CUDA build"),
    (SERVER, LAPTOP | {"VLLM_CANN_DEVICE": "cpu"}, "error", "torch is a CUDA build"),
    (SERVER, package("triton", "3"), "error", "`uv pip uninstall triton`"),
    (LAPTOP, package("triton", "3"), "warning", "`uv pip uninstall triton`"),
    (SERVER, package("triton-ascend", "3"), "warning", "`uv pip uninstall triton-ascend`"),
    (SERVER, package("triton-ascend", "3") | package("triton", "3"), "error", "overwrite"),
    (SERVER, {"/site/triton/backends/a": ""}, "error", "/site/triton."),
    (SERVER, package("vllm_ascend", "1", points=PLATFORM.format("a")), "error", "vllm-ascend`"),
    (LAPTOP, package("other", "1", points=PLATFORM.format("a")), "warning", "other is a platform"),
    (LAPTOP, {"VLLM_PLUGINS": ""}, "error", "add cann,cann_models to it"),
    (LAPTOP, {"VLLM_PLUGINS": "cann, cann_models"}, "error", "add cann_models to it"),
    (LAPTOP, {"VLLM_TARGET_DEVICE": "cpu"}, "error", "uses its own CPU platform"),
    (LAPTOP, {"/site/vllm_cann/_kernels": None}, "error", "--reinstall-package vllm-cann"),
    (LAPTOP, {"/site/vllm_cann/_cann": None}, "warning", "simulator's runtime"),
    (SIMULATED, {"/site/vllm_cann/_cann": None}, "error", "simulator's runtime"),
    (LAPTOP, {"/site/vllm_cann_no_cann.pth": None}, "error", "without CANN"),
    # Devices
    (LAPTOP, {"VLLM_CANN_DEVICE": "sim-a4"}, "error", "Did you mean sim-a"),
    (LAPTOP, {"VLLM_CANN_DEVICES": "cpu"}, "warning", "Did you mean VLLM_CANN_DEVICE?"),
    (LAPTOP, A2_ON_BUS, "warning", "has an Ascend A2, but there is no /dev/davinciN"),
    (SERVER, {"/dev/": None, "VLLM_CANN_DEVICE": "npu"}, "error", "no /dev/davinciN"),
    (SERVER, {"/dev/hisi_hdc": None}, "error", "lacks /dev/hisi_hdc"),
    (SERVER, {"/sys/": None}, "error", "Set SOC_VERSION"),
    (SERVER, {"ASCEND_RT_VISIBLE_DEVICES": "2,3"}, "error", "from 0 to 1"),
    (SERVER, {"ASCEND_RT_VISIBLE_DEVICES": "0, 1"}, "error", "no spaces"),
    (SIMULATED, {"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, "error", "from 0 to 7"),
    # The driver, CANN and NNAL
    (SERVER, {DRIVER: None}, "error", f"no driver in {DRIVER}"),
    (SERVER, {f"{DRIVER}/lib64/driver/": None, f"{DRIVER}/lib64/a": ""}, "error", "libascend_hal"),
    (SERVER, {f"{DRIVER}/version.info": None}, "warning", "version is not known"),
    (SERVER, {f"{DRIVER}/version.info": "Version=24.1.rc3"}, "warning", "driver is 24.1.rc3"),
    (
        SERVER,
        {
            "/etc/ascend_install.info": "Driver_Install_Path_Param=/opt\n",
            "/opt/driver/version.info": "Version=25.5.1",
        },
        *("warning", "driver is 25.5.1"),
    ),
    (
        SERVER,
        {f"{HOME}/devlib/libascend_hal.so": "", "LD_LIBRARY_PATH": f"{HOME}/devlib:{LIBRARIES}"},
        *("error", "is a stub"),
    ),
    (SERVER, {"ASCEND_": None}, "error", f"`source {HOME}/set_env.sh`"),
    (SERVER, {HOME: None}, "error", "does not exist, so torch_npu will not load. Install CANN"),
    (SERVER, {"LD_LIBRARY_PATH": LIBRARIES.replace(HOME, "/a")}, "error", "libascendcl.so"),
    (SERVER, {f"{HOME}/lib64/libhccl.so": None}, "error", "Install Ascend-cann-910b-ops 9.2.0"),
    (SERVER, {TOOLKIT: "version=8.3.RC1"}, "error", "CANN is 8.3.RC1"),
    (SERVER, {TOOLKIT: "version=9.10.0"}, "warning", "CANN is 9.10.0"),
    (SERVER, {TOOLKIT: None}, "warning", "no record"),
    (SERVER, {OPS: "version=9.1.0"}, "warning", "is 9.1.0, but the toolkit is 9.2.0"),
    (SERVER, {f"{CARD}/device": "0xd803"}, "error", "Install Ascend-cann-A3-ops"),
    (P310, {f"{ASCEND}/nnal": None}, "error", "Attention needs it. Install NNAL"),
    (P310, {"LD_LIBRARY_PATH": LIBRARIES.replace(ATB, "/a")}, "error", "nnal/atb/set_env.sh"),
    (P310, {"LD_LIBRARY_PATH": LIBRARIES.replace("abi_1", "abi_0")}, "error", "C++ ABI"),
    (P310, {f"{ATB}/version.info": "Ascend-cann-atb : 8.2.RC1"}, "error", "NNAL is 8.2.RC1"),
    # The network
    (LAPTOP, {"VLLM_HOST_IP": "203.0.113.77"}, "error", "not an address of this host"),
    (LAPTOP, {"VLLM_HOST_IP": "node1"}, "warning", "not an IP address"),
    (SERVER, {"HCCL_IF_IP": "10.0.0.1 10.0.0.2"}, "error", "not an IP address"),
    (LAPTOP, {"GLOO_SOCKET_IFNAME": "lo,absent0"}, "error", "choose from: lo"),
    (LAPTOP, {"TP_SOCKET_IFNAME": "absent0"}, "warning", "TP_SOCKET_IFNAME=absent0"),
    (SERVER, {"HCCL_SOCKET_IFNAME": "=l"}, "error", "HCCL_SOCKET_IFNAME==l"),
    (SERVER, {"HCCL_BUFFSIZE": "1024M"}, "error", "HCCL_BUFFSIZE=1024M"),
    (SERVER, {"HCCL_CONNECT_TIMEOUT": "60"}, "error", "from 120 to 7200"),
    (SERVER, {"HCCL_RDMA_TIMEOUT": "21"}, "error", "from 5 to 20"),
    (SERVER, {"HCCL_RDMA_TC": "130"}, "error", "a multiple of 4 from 0 to 252"),
    (SERVER, {"HCCL_EXEC_TIMEOUT": "0.05"}, "error", "a whole number"),
    (SERVER, AIV | {"HCCL_EXEC_TIMEOUT": "5s"}, "error", "at most two decimals"),
    (P310, AIV | {"HCCL_EXEC_TIMEOUT": "0"}, "error", "from 1 to 17340"),
    (SERVER, MOONCAKE, "warning", "mount the host's /etc/hccn.conf"),
    (SIMULATED, {"HCCL_CONNECT_TIMEOUT": "60"}, "warning", "On a card"),
    (LAPTOP, {"http_proxy": "http://a:secret@b", "no_proxy": "localhost"}, "warning", "Add 127."),
]


@pytest.mark.parametrize(("sound", "fault", "severity", "words"), FAULTS, ids=range(len(FAULTS)))
def test_one_fault_gives_one_finding(tmp_path, sound, fault, severity, words):
    (finding,) = said(build(tmp_path, sound | fault))
    assert finding.startswith(severity) and words in finding and "secret" not in finding


def test_an_a2_needs_no_nnal(tmp_path):
    assert said(build(tmp_path, SERVER | {f"{ASCEND}/nnal": None})) == []


def test_it_shows_the_versions(tmp_path):
    found = examine(build(tmp_path, SERVER))[0]
    assert (found["device"], found["cards"], found["torch"]) == ("npu", "2 x Ascend A2", "3.1")
    assert (found["driver"], found["cann"], found["nnal"]) == ("26.0.rc1", "9.2.0", "9.2.0")


def test_a_device_file_that_is_shut_to_the_user(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)  # the folders above are shut to other users too
    host, user = build(Path(), SERVER), os.getuid()
    for file in Path("dev").iterdir():
        file.chmod(0o444 if file.name == "davinci3" else 0o666)
    os.setresuid(user or 65534, -1, -1)  # root may open anything
    try:
        (finding,) = said(host)
    finally:
        os.setresuid(user, -1, -1)
    assert "may not open /dev/davinci3. Join the group" in finding


def test_the_image_has_the_cann_that_the_doctor_wants():
    assert f"cann:{CANN}." in (Path(__file__).parents[1] / "Dockerfile").read_text()


def command(folder, broken, *words, **variables):
    for name in broken:
        (folder / f"{name}.py").write_text(f"raise ImportError('{name} is broken')")
    program = shutil.which("vllm-cann", path=Path(sys.executable).parent)
    variables |= {"PYTHONPATH": str(folder), "VLLM_CANN_DEVICE": "sim-a2"}
    return subprocess.run(
        [program, *words], env=variables, capture_output=True, text=True, timeout=60
    )


def test_the_command_needs_no_heavy_package(tmp_path):
    usage = command(tmp_path, ["torch", "torch_npu", "vllm", "transformers", "numpy"], "--help")
    assert all(name in usage.stdout for name in COMMANDS)

    run = command(tmp_path, ["msgspec", "aiohttp"], "doctor", http_proxy="p")
    assert run.returncode == 0 and "warning: With http_proxy" in run.stdout

    run = command(tmp_path, [], "doctor", "--json", VLLM_PLUGINS="ascend")
    report = json.loads(run.stdout)
    assert (run.returncode, report["format"], report["ok"]) == (1, 1, False)
    assert report["found"]["torch"] == metadata.version("torch")
    assert list(report["findings"][0]) == ["severity", "subject", "problem", "fix"]
    assert report["findings"][0]["subject"] == "VLLM_PLUGINS"

    run = command(tmp_path, ["pydantic"], "doctor", http_proxy="p")
    assert "With http_proxy" in run.stdout

    run = command(tmp_path, ["psutil"], "doctor")
    assert run.returncode == 1 and "psutil is broken" in run.stdout
