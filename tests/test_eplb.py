import json
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.balancing import zipf_loads
from vllm_cann import LaunchError, cli
from vllm_cann.eplb.expert_map import (
    RECORDING_KEY,
    default_placement,
    read_map,
    read_recording,
    write_placement,
    write_recording,
)
from vllm_cann.eplb.policy import is_sound, plan, rank_loads

LOADS = np.array([[60, 20, 10, 10], [0, 0, 0, 0]])
BEFORE = np.array([[[0, 1, 2], [3, 1, 2]], [[0, 1, 2], [3, 0, 1]]])
AFTER = np.array([[[0, 1, 2], [3, 1, 0]], [[0, 1, 2], [3, 0, 1]]])
GONE = object()
LAYER = "layer_list", 1
DEVICE = *LAYER, "device_list", 1


@pytest.fixture
def recording(tmp_path):
    write_recording(tmp_path / "map.json", LOADS, BEFORE, AFTER)
    return tmp_path / "map.json"


def edit(path, keys, value):
    parent = document = json.loads(path.read_text())
    for key in keys[:-1]:
        parent = parent[key]
    if value is GONE:
        del parent[keys[-1]]
    else:
        parent[keys[-1]] = value
    path.write_text(json.dumps(document))


def layer_entry(number, devices):
    listed = [{"device_id": rank, "device_expert": held} for rank, held in enumerate(devices)]
    return {"layer_id": number, "device_count": len(devices), "device_list": listed[::-1]}


def test_the_default_is_all_experts_and_then_copies():
    assert default_placement(4, 2).tolist() == [[0, 1], [2, 3]]
    assert default_placement(4, 3, 5).tolist() == [[0, 1, 2], [3, 0, 1], [2, 3, 0]]


@pytest.mark.parametrize(
    ("sizes", "fix"),
    [
        ((8, 3, 0), "to 1, or"),
        ((8, 4, 5), "to 4 or 8,"),
        ((4, 2, 6), "to 4 or fewer"),
        ((4, 2, -2), "to 0 or more"),
    ],
)
def test_an_impossible_default_names_the_fix(sizes, fix):
    with pytest.raises(LaunchError, match=fix):
        default_placement(*sizes)


def test_a_map_is_read_by_its_ids_and_may_repeat_an_expert_on_a_rank(tmp_path):
    layers = [[[0, 0], [1, 2]], [[2, 1], [0, 1]]]
    entries = [layer_entry(*entry) for entry in enumerate(layers)]
    path = tmp_path / "map.json"
    path.write_text(json.dumps({"moe_layer_count": 2, "layer_list": entries[::-1]}), "utf-8-sig")
    assert read_map(path, 3, 2, 2).tolist() == layers


def test_a_recording_reads_back_and_loads_as_a_map(recording):
    for found, written in zip(read_recording(recording), (LOADS, BEFORE, AFTER), strict=True):
        assert found.tolist() == written.tolist()
    assert read_map(recording, 4, 2).tolist() == AFTER.tolist()
    with pytest.raises(LaunchError, match="Cannot write"):
        write_recording(recording / "below.json", LOADS, BEFORE, AFTER)


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        (("layer_list",), GONE, "has no layer_list"),
        (("layer_list",), [], "layer_list is [], but should not be empty"),
        (("moe_layer_count",), 3, 'is 3, but "layer_list" has 2'),
        (("moe_layer_count",), "2", 'moe_layer_count is "2", but should be a valid integer'),
        (LAYER, None, "layer_list[1] is null, not an object"),
        (LAYER, layer_entry(1, [[0, 1, 2]] * 3), "layer 1 has 3 devices"),
        ((*LAYER, "layer_id"), 0, "lists layer 0 twice"),
        ((*LAYER, "layer_id"), 2, "Number the layers from 0 to 1"),
        ((*LAYER, "device_count"), 1, "of layer 1 is 1, but"),
        ((*DEVICE, "device_id"), 0, "layer 1 lists device 0 twice"),
        ((*DEVICE, "device_id"), True, "layer_list[1].device_list[1].device_id is true"),
        ((*DEVICE, "device_expert"), 3, "layer_list[1].device_list[1].device_expert is 3"),
        ((*DEVICE, "device_expert"), [3, 0], "layer 1, device 1 holds 2 experts"),
        ((*DEVICE, "device_expert", 0), 2, "layer 1 has no device with expert 3"),
        *(
            ((*DEVICE, "device_expert", 2), bad, f"layer 1, device 1 holds {json.dumps(bad)},")
            for bad in (4, -1, 10**30)
        ),
        *(
            ((*DEVICE, "device_expert", 2), bad, f"_list[1].device_expert[2] is {json.dumps(bad)},")
            for bad in (True, 1.5, [1], "1")
        ),
        ((RECORDING_KEY, "version"), 2, "Upgrade vllm-cann"),
    ],
)
def test_a_bad_map_is_refused_with_its_place(recording, keys, value, cause):
    edit(recording, keys, value)
    with pytest.raises(LaunchError, match=f"map.json: .*{re.escape(cause)}"):
        read_map(recording, 4, 2)


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        (("version",), 2, "only 1 is known"),
        (("ep_size",), 4, "6 slots do not divide"),
        (("target", "num_logical_experts"), GONE, "target has no num_logical_experts"),
        (("target", "physical_to_logical_map", 1), [0, 1], "layer 1 of"),
        (("target", "physical_to_logical_map", 1, 4), "0", 'logical_map[1][4] is "0"'),
    ],
)
def test_a_placement_file_reads_back_and_a_fault_is_named(tmp_path, keys, value, cause):
    write_placement(path := tmp_path / "placement.json", AFTER)
    assert read_map(path, 4, 2).tolist() == AFTER.tolist()
    edit(path, keys, value)
    with pytest.raises(LaunchError, match=re.escape(cause)):
        read_map(path, 4, 2)


def test_a_map_from_numpy_or_windows_is_read(recording):
    wanted, text = read_map(recording, 4, 2), recording.read_text()
    recording.write_text(json.dumps(json.loads(text, parse_int=float)), "utf-16")
    assert (read_map(recording, 4, 2) == wanted).all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "it is empty"),
        ('{\n  // ours\n  "a": 1}', 'line 2, column 3, at "// ours"'),
        ('{"layer_list": [', "at its end"),
        ('{"moe_layer_count": 1, "moe_layer_count": 2}', "is given 2 times"),
    ],
)
def test_bad_json_is_shown(tmp_path, text, cause):
    (tmp_path / "map.json").write_text(text)
    with pytest.raises(LaunchError, match=cause):
        read_map(tmp_path / "map.json", 4, 2)


@pytest.mark.parametrize("content", [None, b"", b"{", b"\x80\x81", b"[]", b"[" * 10**5], ids=type)
def test_a_file_that_is_no_map_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "map.json").write_bytes(content)
    with pytest.raises(LaunchError, match=r"map\.json"):
        read_map(tmp_path / "map.json", 4, 2)


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [((4, 4), "is for 2 devices"), ((4, 2, 3), "has 2 layers"), ((6, 2), "expert 4 or 1 more")],
)
def test_a_map_for_another_launch_is_refused(recording, sizes, cause):
    with pytest.raises(LaunchError, match=cause):
        read_map(recording, *sizes)


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        ((), GONE, "plain map"),
        (("loads", 1), [1], '"loads" is not 2 lists'),
        *((("loads", 1, 2), bad, r"loads\[1\]\[2\]") for bad in (-1, float("nan"), True, "1")),
        (("before", 1), GONE, "shape"),
        (("before", 1, 0, 0), 9, '"before", layer 1, device 0'),
    ],
)
def test_a_bad_recording_is_refused(recording, keys, value, cause):
    edit(recording, (RECORDING_KEY, *keys), value)
    with pytest.raises(LaunchError, match=cause):
        read_recording(recording)


def test_replicas_share_a_load():
    assert rank_loads(LOADS, BEFORE).tolist() == [[75, 25], [0, 0]]
    assert rank_loads(LOADS, AFTER).tolist() == [[50, 50], [0, 0]]


def test_zipf_loads_are_evened_out_and_then_left_alone():
    loads, current = zipf_loads(8, 256, 0.8, 0), np.tile(default_placement(256, 64, 64), (8, 1, 1))
    new = plan(loads, current)
    totals = rank_loads(loads, new)
    assert (totals.max(axis=1) <= 1.1 * totals.mean(axis=1)).all()
    assert (new != current).mean() < 0.5
    assert np.array_equal(plan(loads, current), new)
    assert np.array_equal(plan(loads, new), new)


@pytest.mark.parametrize(("hot", "moves"), [(0, 0), (105, 0), (111, 0), (112, 2)])
def test_a_plan_must_cut_the_peak_by_more_than_five_percent(hot, moves):
    cold = 100 if hot else 0
    current = default_placement(4, 2)[None]
    assert (plan(np.array([[hot, hot, cold, cold]]), current) != current).sum() == moves


def test_plans_keep_the_rules_from_any_placement():
    random, adopted = np.random.default_rng(0), 0
    for _ in range(400):
        ranks, slots = random.integers(1, 7, size=2)
        experts = random.integers(1, ranks * slots + 1)
        spare = random.integers(experts, size=ranks * slots - experts)
        current = random.permutation([*range(experts), *spare]).reshape(1, ranks, slots)
        loads, old = random.integers(5, size=(1, experts)) ** 4, current.copy()
        new = plan(loads, current)
        assert np.array_equal(current, old)
        if np.array_equal(new, old):
            continue
        adopted += 1
        assert rank_loads(loads, new).max() < 0.95 * rank_loads(loads, old).max()
        assert set(new.flat) == set(range(experts))
        for had, has in zip(old[0].tolist(), new[0].tolist(), strict=True):
            assert len(set(has)) == slots
            assert all(had[slot] == expert for slot, expert in enumerate(has) if expert in had)
    assert adopted > 150


@pytest.mark.parametrize(
    ("new", "sound"),
    [
        ([[0, 1, 3], [2, 0, 1]], True),
        ([[0, 1, 2], [2, 0, 1]], False),  # loses 3
        ([[0, 3, 3], [2, 0, 1]], False),  # two copies on a rank
        ([[1, 0, 2], [3, 0, 1]], False),  # changes slots within a rank
    ],
)
def test_an_unsound_plan_is_recognised(new, sound):
    assert is_sound(default_placement(4, 2, 2), np.array(new), 4) == sound


@pytest.fixture
def command(recording, monkeypatch, capsys):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["vllm-cann", "experts", str(recording), *flags])
        return cli.main(), "".join(capsys.readouterr())

    monkeypatch.chdir(recording.parent)
    return run


def test_the_command_plots_layers_and_ranks(command):
    status, text = command()
    assert status == 0
    assert "peak/mean 1.50 before, 1.00 after" in text
    assert "1 of 12 slots" in text
    assert re.search(r"1 +0.50 #{9} +1.00 #{19}\n", command("--layer", "0", "--output", "a.svg")[1])
    bars = ElementTree.parse("a.svg").findall("{*}rect")
    heights = np.array([float(bar.get("height")) for bar in bars])
    assert heights / heights[-1] == pytest.approx([1.5, 0.5, 1, 1], abs=0.01)
    assert "No tokens" in command("--layer", "1")[1]


@pytest.mark.parametrize(
    ("flag", "fix"),
    [
        ("--layer=2", "from 0 to 1"),
        ("--layer=-1", "from 0 to 1"),
        ("--output=a.png", "with .svg"),
        ("--output=missing/a.svg", "another --output"),
    ],
)
def test_the_command_refuses_bad_options(command, flag, fix):
    status, text = command(flag)
    assert status == 2
    assert fix in text
