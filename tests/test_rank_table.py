"""Reading rank tables, and `vllm-cann ranktable` with scripts for the driver's two tools."""

import json
import os
import sys
from dataclasses import replace

import pytest

from vllm_cann import LaunchError
from vllm_cann.cli import main
from vllm_cann.hardware.rank_table import MOST_BYTES, Entry, pair_table, read_table

HERE, THERE = "127.0.0.1", "192.0.2.7"
_NPU_SMI = r"""#!/bin/sh
if [ "$2" = -l ]; then
    printf '\tTotal Count    : 2\n'
    printf "\n\tNPU ID         : %s\n\tChip Count     : $CHIPS\n" 0 1
else
    printf '\tSDID           : %s\n\tSuper Pod Size : 384\n\tSuper Pod ID   : 5\n' "9$5$7"
fi
"""
_HCCN_TOOL = r"""#!/bin/sh
case $3 in
    -ip) printf "${ANSWER:-ipaddr:29.1.0.%s\nnetmask:255.255.0.0\n}" "$2";;
    -vnic) printf 'vnic link status: UP\nvnic ipaddr: 192.168.%s.199\n' "$2";;
esac
"""


def entry(number, host=HERE, **changes):
    given = {"server_id": host, "device_id": str(number), "device_ip": f"29.2.0.{number}"}
    return given | {"cluster_id": str(number + 1)} | changes


def table(*decoders, **changes):
    lists = {"prefill_device_list": [entry(0)], "decode_device_list": [entry(1), *decoders]}
    return json.dumps({"version": "1.2", "status": "completed"} | lists | changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_may_have_plain_numbers_and_other_keys(tmp_path, encoding):
    (path := tmp_path / "t").write_text(table(entry(2, device_id=2, rack="4")), encoding)
    assert read_table(path).decode[1] == Entry(HERE, 2, "29.2.0.2", 3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (table()[:-5], "not JSON .* line 1"),
        ("[" * 10**5, "not JSON"),
        (" " * (MOST_BYTES + 1), "larger than 8 MiB"),
        ("[]", r"holds \[\], not an object"),
        (table(version="1.0"), 'version is "1.0"'),
        (table(status="initializing"), 'status is "initializing"'),
        ('{"version": "1.2", "server_list": []}', "has no prefill_device_list"),
        (table(decode_device_list=[]), r"decode_device_list is \[\]"),
        (table("npu2"), r'decode_device_list\[1\] is "npu2"'),
        (table(entry(2, device_ip=None)), r"list\[1\].device_ip is null"),
        (table(entry(2, device_ip="0.0.0.0")), r'\[1\].device_ip is "0.0.0.0"'),
        (table(entry(2, "node-b")), r'\[1\].server_id is "node-b", not an IP'),
        (table(entry(2, server_id=7)), r"\[1\].server_id is 7, not an IP"),
        (table(entry(2, device_id=True)), r"\[1\].device_id is true"),
        (table(entry(2, cluster_id=2**64)), r"\[1\].cluster_id is 18"),
        (table(entry(2, cluster_id="1")), r"\[1\].cluster_id is 1, as in prefill_device_list\[0\]"),
        (table(entry(2, device_id="0")), r"\[1\].device_id is 0, as in prefill"),
        (table(entry(1, THERE, cluster_id=9)), r"\[1\].device_ip is 29.2.0.1, as in decode"),
        (table(entry(2, super_pod_id="0")), r"\[1\] has no super_device_id"),
        (table(entry(2, super_pod_id=0, super_device_id=0)), r"only one of decode_device_list\[1"),
        (table().replace('"cluster_id": "2"', '"device_id": "2"'), '"device_id" is given 2 times'),
    ],
    ids=lambda text: text[-20:],
)
def test_a_fault_is_named(tmp_path, text, words):
    (path := tmp_path / "t.json").write_text(text)
    with pytest.raises(LaunchError, match=f"t.json cannot be used: .*{words}"):
        read_table(path)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(LaunchError, match="not a file"):
        read_table(path)


def test_a_pair_is_grouped_by_host_and_pod():
    first = Entry(HERE, 3, "192.168.3.199", 1, 5, 30)

    def layout(**changes):
        pair = json.loads(pair_table(first, replace(first, device_id=4, **changes)))
        ranks = [[one["rank_id"] for one in host["device"]] for host in pair["server_list"]]
        pods = {pod["super_pod_id"]: len(pod["server_list"]) for pod in pair["super_pod_list"]}
        return pair["server_count"], ranks, pods

    assert layout() == ("1", [["0", "1"]], {"5": 1})
    assert layout(server_id=THERE) == ("2", [["0"], ["1"]], {"5": 2})
    assert layout(server_id=THERE, super_pod_id=6) == ("2", [["0"], ["1"]], {"5": 1, "6": 1})


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    for name, text in ("npu-smi", _NPU_SMI), ("hccn_tool", _HCCN_TOOL):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)

    def run(flags, **variables):
        host = {"VLLM_CANN_DEVICE": "npu", "SOC_VERSION": "ascend910b1", "CHIPS": "1"}
        host |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HCCN_TOOL_PATH": "./hccn_tool"}
        for name, value in (host | variables).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "argv", ["vllm-cann", "ranktable", *flags.split()])
        return main(), "".join(capsys.readouterr())

    return run


def test_the_parts_of_two_hosts_are_joined_in_the_order_of_their_addresses(command, tmp_path):
    flags = f"--ips {THERE} {HERE} --npus-per-node 2 --network-card-name lo"
    flags += " --prefill-device-cnt 3 --decode-device-cnt 1"
    status, text = command(flags)
    assert status == 1 and f"still needs ranktable.{THERE}.json" in text
    assert not (path := tmp_path / "ranktable.json").exists()
    part = {"version": "1.2", "device_list": [entry(0, THERE), entry(1, THERE)]}
    (tmp_path / f"ranktable.{THERE}.json").write_text(json.dumps(part))
    assert command(flags)[0] == 0
    assert json.loads(path.read_text()) == {
        **{"version": "1.2", "server_count": "2", "status": "completed"},
        "prefill_device_list": [
            *part["device_list"],
            entry(0, device_ip="29.1.0.0", cluster_id="3"),
        ],
        "decode_device_list": [entry(1, device_ip="29.1.0.1", cluster_id="4")],
    }
    status, text = command("--check ranktable.json")
    assert status == 0 and text.split()[-4:] == ["decode", HERE, "devices", "1"]


def test_each_chip_of_an_a3_is_asked_for_its_own_pod_ids(command, tmp_path):
    flags = f"--ips {HERE} --prefill-device-cnt 1 --decode-device-cnt 1 --local-device-ids 1,2"
    assert command(flags, SOC_VERSION="ascend910_9391", CHIPS="2")[0] == 0
    written = read_table(tmp_path / "ranktable.json")
    assert written.prefill == [Entry(HERE, 1, "192.168.1.199", 1, 5, 901)]
    assert written.decode == [Entry(HERE, 2, "192.168.2.199", 2, 5, 910)]


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        ("--decode-device-cnt 2", {}, "ask for 3 devices, and the hosts give 2"),
        ("--npus-per-node 8", {}, "This host has devices [0, 1]"),
        ("--network-card-name eth99", {}, "eth99 has none of the addresses"),
        (f"--ips {HERE} {HERE}", {}, "names a host twice"),
        ("--output no/t.json", {}, "Cannot write no/t"),
        ("", {"HCCN_TOOL_PATH": "./absent"}, "`./absent -i 0 -ip -g` has failed"),
        (
            "",
            {"ANSWER": "no ip was preconfigured"},
            "gave no ipaddr. It printed: no ip was preconfigured",
        ),
        ("", {"ANSWER": "ipaddr:0.0.0.0"}, 'device 0.device_ip is "0.0.0.0"'),
        ("", {"ANSWER": "ipaddr:29.1.0.1"}, "device_ip is 29.1.0.1, as in"),
        ("", {"VLLM_CANN_DEVICE": "cpu"}, "needs an A2 or an A3"),
    ],
)
def test_no_table_is_written_that_cannot_work(command, tmp_path, flags, variables, words):
    flags = f"--ips {HERE} --prefill-device-cnt 1 --decode-device-cnt 1 {flags}"
    status, text = command(flags, **variables)
    assert status == 2 and words in text
    assert not (tmp_path / "ranktable.json").exists()
