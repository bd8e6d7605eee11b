"""Each parser meets damaged inputs and garbage, and may only succeed or raise its own error."""

import json
import random
import socket
import tracemalloc
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from vllm_cann.eplb import expert_map, plot
from vllm_cann.eplb.policy import rank_loads
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import rank_table
from vllm_cann.proxy.replies import EarlyReply
from vllm_cann.proxy.request_body import COMPLETIONS, RequestBody
from vllm_cann.quantization import modelslim
from vllm_cann.transfer import protocol as m
from vllm_cann.transfer import wire
from vllm_cann.transfer.params import KVTransferParams
from vllm_cann.transfer.stores import tensor_files

pytestmark = pytest.mark.timeout(60)

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2**31, 2**63, -(2**63), 2**64 - 1, 0.5, 1.0, 1e308, 5e-324),
    *(float("nan"), float("inf"), "", " ", "1", "²", "٣", "\0", "../..", "x" * 5000, "9" * 5000),
    *([], {}, [[]], [None], {"": {}}, [0] * 300),
]
JSON_VALUES = [*ODD_VALUES, 10**400, "\ud800", {"\ud800": 0}]
ODD_BYTES = [
    *(b"\0", b"\xff\xfe", b"\xef\xbb\xbf", b'"', b"\\", b"-", b"e999", b"9" * 5000, b"[" * 5000),
    *(head + b"\x7f\xff\xff\xff" for head in (b"\xdd", b"\xdf", b"\xdb", b"\xc6", b"\xc9")),
    b"\x91" * 5000,  # these six are msgpack's long values and its nesting
]


def changed(value, chance, odd_values):
    """A copy in which one part is replaced, dropped or doubled."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
        return chance.choice(odd_values)
    copy, roll = value.copy(), chance.random()
    key = chance.choice([*value] if isinstance(value, dict) else range(len(value)))
    if roll < 0.1:
        del copy[key]
    elif roll < 0.2 and isinstance(copy, list):
        copy.append(copy[key])
    elif roll < 0.2:
        copy[chance.choice([odd for odd in odd_values if isinstance(odd, str)]) + key] = copy[key]
    else:
        copy[key] = changed(copy[key], chance, odd_values)
    return copy


def damaged(sample, encode, odd_values, rounds):
    chance, whole = random.Random(0), encode(sample)
    for _ in range(rounds):
        yield encode(changed(sample, chance, odd_values))
        yield encode(changed(changed(sample, chance, odd_values), chance, odd_values))
        at, noise = chance.randrange(len(whole)), chance.randbytes(chance.randrange(1, 40))
        patch = chance.choice([b"", noise[:1], chance.choice(ODD_BYTES)])
        yield whole[:at] + patch + whole[at + chance.randrange(2) :]
        yield chance.choice([noise, whole[:at]])


@contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def fuzz(inputs, parse, own_error):
    outcomes = set()
    with little_memory():
        for given in inputs:
            try:
                parse(given)
                outcomes.add("taken")
            except own_error as error:
                assert 20 < len(str(error)) < 1000, given[:300]
                outcomes.add("refused")
    assert outcomes == {"taken", "refused"}


def fuzz_file(path, sample, read, most_bytes):
    def parse(content):
        path.write_bytes(content)
        read()

    parse(json.dumps(sample).encode())
    fuzz(damaged(sample, lambda x: json.dumps(x).encode(), JSON_VALUES, 100), parse, LaunchError)
    # Nesting that the decoder only just takes may be too much for what handles it next.
    chance = random.Random(0)
    for depth in range(900, 1000):
        text = json.dumps(changed(sample, chance, ["@"]))
        with suppress(LaunchError):
            parse(text.replace('"@"', "[" * depth + "]" * depth).encode())
    with path.open("wb") as file:
        file.truncate(most_bytes + 1)  # a hole, which takes no room
    with little_memory(), pytest.raises(LaunchError, match=f"larger than {most_bytes >> 20} MiB"):
        read()


@pytest.fixture
def recording(tmp_path):
    path, before = tmp_path / "map.json", np.stack([expert_map.default_placement(4, 2, 2)] * 2)
    expert_map.write_recording(
        path, np.array([[9.5, 3, 40, 7], [5, 60, 1, 0]]), before, before[:, ::-1]
    )
    return path


def test_expert_maps(recording):
    def read():
        placement = expert_map.read_map(recording, experts=4, ranks=2, layers=2)
        assert placement.shape[:2] == (2, 2)
        assert all({*layer.flat} == {0, 1, 2, 3} for layer in placement)

    sample = json.loads(recording.read_text())
    del sample[expert_map.RECORDING_KEY]
    fuzz_file(recording, sample, read, 2**25)


def test_recordings(recording):
    def read():
        loads, *placements = expert_map.read_recording(recording)
        assert "nan" not in plot.as_text(*(rank_loads(loads, one) for one in placements), None)

    fuzz_file(recording, json.loads(recording.read_text()), read, 2**25)


def test_rank_tables(tmp_path):
    def read():
        table = rank_table.read_table(path)
        path.write_text(table.as_text())
        assert rank_table.read_table(path) == table

    path = tmp_path / "table.json"
    entries = [rank_table.Entry("10.0.0.1", at, f"10.1.0.{at}", at, 0, at) for at in (1, 2, 3)]
    sample = json.loads(rank_table.RankTable(entries[:1], entries[1:]).as_text())
    fuzz_file(path, sample, read, 2**23)


def test_modelslim_descriptions(tmp_path):
    def read():
        format_ = modelslim.ModelSlimConfig()
        format_.maybe_update_config(str(tmp_path))
        assert {scheme.name for scheme in format_.schemes()} <= modelslim.SCHEMES.keys()
        assert all(len(names) == 4 for names in format_.kv_cache_scales().values())

    sample = {"version": "1.0.0", "group_size": 64, "a.weight": "W4A8_DYNAMIC", "b.bias": "FLOAT"}
    sample["c.k_proj.kv_cache_scale"] = "C8"
    fuzz_file(tmp_path / modelslim.DESCRIPTION, sample, read, 2**28)


@pytest.mark.parametrize(("given", "size"), [(64.0, 64), ("64", 64), (-1, 0), (None, 0)])
def test_a_group_size_in_another_form_is_not_lost(tmp_path, given, size):
    description = {"group_size": given, "a.weight": "W8A16"}
    (tmp_path / modelslim.DESCRIPTION).write_text(json.dumps(description))
    (format_ := modelslim.ModelSlimConfig()).maybe_update_config(str(tmp_path))
    assert format_.scheme_of("a").group_size == size


def test_modelslim_indexes(tmp_path):
    def read():
        assert all(map(Path.is_file, modelslim.ModelSlimConfig().check_files(tmp_path, [])))

    (tmp_path / "one").touch()
    sample = {"weight_map": {"a.weight": "one", "b.weight": "one"}}
    fuzz_file(tmp_path / "quant_model_weights.safetensors.index.json", sample, read, 2**28)


def test_the_headers_of_stored_tensors(tmp_path):
    """A damaged one is a miss."""
    tensor_files.save(path := tmp_path / "file", {"keys": torch.ones(2, 4)}, "owner")
    sample, data = json.loads(path.read_bytes()[8:-32]), path.read_bytes()[-32:]
    headers, hits = damaged(sample, lambda x: json.dumps(x).encode(), JSON_VALUES, 100), set()
    for header in b"[" * 5000, *headers:
        path.write_bytes(len(header).to_bytes(8, "little") + header + data)
        shapes = tensor_files.shapes_in(path, "owner")
        if tensors := tensor_files.tensors_in(path, "owner"):
            assert {name: [*tensor.shape] for name, tensor in tensors.items()} == shapes
        hits.add(bool(tensors))
    assert hits == {True, False}


def test_requests_to_the_proxy():
    sample = {"prompt": [[1, 2], [3]], "n": 1, "echo": True, "logprobs": 1, "vllm_xargs": {"a": 1}}
    outcomes = set()
    for body in damaged(sample, lambda x: json.dumps(x).encode(), JSON_VALUES, 200):
        try:
            order = RequestBody.of(COMPLETIONS, body)
            outcomes.add((order.can_be_split, order.is_single))
            assert order.for_prefiller({}) != order.for_decoder(None)
        except EarlyReply:
            outcomes.add("refused")
    assert outcomes > {"refused", (True, False), (False, True)}


ADDRESS = m.Address("127.0.0.1", 1)
LAYER = m.Layer(0, 0, 2, "float16", False, (m.Pages(4096, 8, 16, 64),))
MESSAGES = [
    *(m.Refusal("no"), m.Ack(), m.Check(True), m.Release("t", "p"), m.LinkRequest("e")),
    *(m.LeaseRequest("t", "p", "c", 0, 2), m.Announcement("t", "p", ADDRESS), m.Poll("f", 1)),
    m.LeaseGrant("f", "e", [m.AgentMetadata(ADDRESS, {"model": "m"}, "e", {"layer": LAYER})]),
    m.Hello(1),
    m.Challenge(bytes(32)),
    m.Proof(bytes(32), ADDRESS, [bytes(32)]),
    m.Progress(1, {"layer": 5}, [[1, 2]]),
    m.Read("f", [m.Slice("layer", 0, 2, [1, 2])]),
]


@pytest.fixture(scope="module")
def receive():
    """Bytes from a peer that then hangs up, as a channel takes them."""

    def receive(data, kind):
        with socket.create_connection(listener.getsockname(), 5) as peer:
            peer.sendall(data)
        with wire.Channel(listener.accept()[0], ADDRESS, 5) as channel:
            return channel.receive(kind | m.Refusal)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield receive


def framed(body):
    return len(body).to_bytes(4) + body


def test_every_kind_of_message_is_fuzzed():
    assert {*map(type, MESSAGES)} == {*m.Message.__subclasses__()}


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_messages(receive, message):
    def parse(body):
        taken = receive(framed(body), type(message))
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(taken), type=type(taken)) == taken

    whole = msgspec.msgpack.encode(message)
    bodies = damaged(msgspec.msgpack.decode(whole), msgspec.msgpack.encode, ODD_VALUES, 60)
    fuzz([whole, *bodies], parse, wire.TransferError)


def test_a_long_message_arrives_whole():
    message = m.Refusal(random.Random(0).randbytes(2**20 + 1).hex())
    peer = wire.Listener("127.0.0.1", 0, 5, lambda channel: channel.send(message))
    with closing(peer), wire.Channel.connect(peer.address, 5) as channel:
        assert channel.receive(m.Refusal) == message


@pytest.mark.parametrize("size", [0, 2, wire.MOST_BYTES, wire.MOST_BYTES + 1, 2**32 - 1])
def test_a_false_length_reserves_no_memory(receive, size):
    with little_memory(), pytest.raises(wire.TransferError):
        receive(size.to_bytes(4) + b"x", m.Ack)


@pytest.mark.parametrize(
    "fields",
    [
        {"type": "Progress", "seen": 0, "tokens": {}, "blocks": [[]] * 5000},
        {
            "type": "Read",
            "attempt_id": "",
            "slices": [{"layer": "", "first_head": 0, "heads": 1, "blocks": [1, 1]}],
        },
    ],
    ids=["empty groups", "one block many times"],
)
def test_a_small_message_cannot_ask_for_much_memory(receive, fields):
    with pytest.raises(wire.TransferError, match="malformed"):
        receive(framed(msgspec.msgpack.encode(fields)), m.Progress | m.Read)


PARAMS = {
    **{"do_remote_prefill": True, "do_remote_decode": False, "remote_request_id": "t"},
    **{"remote_host": "127.0.0.1", "remote_port": "1", "remote_block_ids": [[1, 2], [3]]},
    **{"metaserver": "http://127.0.0.1:1/v1/metaserver", "aborted_request": ["a"], "other": 1},
}


def wishes_of(params):
    return KVTransferParams.of(SimpleNamespace(request_id="r", kv_transfer_params=params))


def test_kv_transfer_params():
    """Wrong ones are logged and count as none. Those taken must be fit to send to a peer."""
    chance = random.Random(0)
    results = [wishes_of(changed(PARAMS, chance, JSON_VALUES)) for _ in range(1500)]
    for wishes in results:
        names = [wishes.remote_request_id or "", *(wishes.aborted_request or ())]
        news = [m.Announcement(name[:1024], "", wishes.peer or ADDRESS) for name in names]
        msgspec.msgpack.decode(msgspec.msgpack.encode(news), type=list[m.Announcement])
    assert 0 < results.count(KVTransferParams()) < len(results)


@pytest.mark.parametrize(
    "large",
    [
        {"remote_block_ids": [[]] * 1025},
        {"remote_block_ids": [[0] * (2**20 + 1)]},
        {"aborted_request": ["a"] * (2**16 + 1)},
        {"metaserver": "http://" + "a" * 1024},
    ],
    ids=range(4),
)
def test_kv_transfer_params_have_limits(large):
    assert wishes_of(PARAMS).peer == ADDRESS and wishes_of(PARAMS | large) == KVTransferParams()
