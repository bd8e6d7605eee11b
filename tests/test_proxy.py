"""`vllm-cann proxy`, against small servers."""

import asyncio
import inspect
import json
import signal
import sys
import tracemalloc
import uuid
from contextlib import AsyncExitStack
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest

from benchmarks.servers import serve
from tests.proxied import CHAT, COMPLETIONS, EVENTS, KV, Backend, World, until
from vllm_cann import LaunchError, cli
from vllm_cann.config.api_keys import secrets_for
from vllm_cann.proxy import uploads
from vllm_cann.proxy.options import parse_address
from vllm_cann.proxy.server import bind
from vllm_cann.transfer.metaserver import ask_for_prefill
from vllm_cann.transfer.protocol import Release

COMMAND = Path(sys.executable).with_name("vllm-cann")
FLOWS = pytest.mark.parametrize("flow", [(), ("--layerwise",)], ids=["prefill-first", "layerwise"])


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in "OPENAI_API_KEY", "ADMIN_API_KEY":
        monkeypatch.delenv(name, raising=False)


def in_a_world(test):
    async def run(**fixtures):
        async with asyncio.timeout(60), aiohttp.ClientSession() as client, AsyncExitStack() as s:
            await test(World(s, client), **fixtures)

    @wraps(test)
    def plain(**fixtures):
        asyncio.run(run(**fixtures))

    plain.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][1:])
    return plain


# The two flows


@in_a_world
async def test_the_prefiller_goes_first_and_the_decoder_gets_its_offer(world):
    prefiller, decoder = await world.start()
    body = {"messages": ["é"], "stream": True, "stream_options": {}, "max_completion_tokens": 9}
    headers = {"X-Request-Id": "mine", "Authorization": "Bearer a", "X-Session-Id": "s"}
    assert await world.post(CHAT, body, headers=headers) == (200, b"".join(EVENTS).decode())
    (first,), (second,) = prefiller.calls, decoder.calls
    transfer_id = str(uuid.UUID(first.transfer_id))
    for call in first, second:
        assert (call.route, call.transfer_id, call.params["remote_request_id"]) == (
            CHAT,
            transfer_id,
            transfer_id,
        )
        assert (call.headers["Authorization"], call.headers["X-Session-Id"]) == ("Bearer a", "s")
    limits = {"max_tokens": 1, "min_tokens": 1, "max_completion_tokens": 1, "stream": False}
    assert first.body == {"messages": ["é"], KV: first.params} | limits
    assert second.body == body | {KV: second.params}
    assert second.params["remote_port"] == prefiller.side_channel.address.port
    assert second.params["unknown"] == [1]
    assert second.params["metaserver"].startswith(f"{world.url}/v1/metaserver?secret=")
    assert await world.complete() == (200, {"from": decoder.port})
    assert decoder.calls[1].transfer_id != transfer_id
    assert await world.metric("requests_total", status="200") == 2
    assert await world.metric("instance_load") == await world.metric("served_alone_total") == 0


@in_a_world
async def test_layerwise_prompts_share_one_prefill(world):
    prefiller, decoder = await world.start("--layerwise")
    decoder.posts = 3
    assert (await world.complete(prompt=["a", "b", "c"], max_tokens=5))[0] == 200
    (prefill,), (decode,) = prefiller.calls, decoder.calls
    assert (prefill.body["prompt"], prefill.body["max_tokens"]) == (["a", "b", "c"], 1)
    assert prefill.params["remote_port"] == decoder.port
    assert prefill.transfer_id == decode.transfer_id == decode.params["remote_request_id"]
    answers = [(status, offer["remote_port"]) for status, offer in decoder.answers]
    assert answers == [(200, prefiller.side_channel.address.port)] * 3
    decoder.posts = 0  # it has the whole prompt in its cache
    assert (await world.complete())[0] == 200 and len(prefiller.calls) == 1


@FLOWS
@in_a_world
async def test_a_preempted_request_is_prefilled_from_its_tokens(world, flow):
    prefiller, decoder = await world.start(*flow)
    decoder.gate.clear()
    stream = await world.open_stream(model="adapter", cache_salt="salt", n=2)
    (call,) = decoder.calls
    status, offer = await decoder.post_to_proxy(call, token_ids=[4, 5], remote_request_id="new")
    assert (status, offer["remote_request_id"]) == (200, "new")
    again = prefiller.calls[1]
    wanted = {"prompt": [4, 5], "model": "adapter", "cache_salt": "salt", "max_tokens": 1}
    assert again.body == wanted | {"min_tokens": 1, "stream": False, KV: again.params}
    assert (again.route, again.transfer_id) == (COMPLETIONS, "new")
    assert (await decoder.post_to_proxy(call, token_ids="x"))[0] == 400
    assert (await world.post("/v1/metaserver?secret=guess", {}))[0] == 403
    decoder.gate.set()
    assert await stream.read() == b"".join(EVENTS[1:])
    await until(lambda: {*prefiller.released} == {Release(call.transfer_id), Release("new")})
    assert (await decoder.post_to_proxy(call))[0] == 403  # the secret has ended with the request
    assert await world.metric("handed_back_total") == 1


@FLOWS
@in_a_world
async def test_a_prompt_that_is_scored_or_searched_stays_with_the_decoder(world, flow):
    prefiller, decoder = await world.start(*flow)
    for fields in {"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}, {"use_beam_search": True}:
        assert (await world.complete(**fields))[0] == 200 and decoder.calls[-1].params is None
    assert await world.metric("served_alone_total", reason="cannot_be_split") == 3
    await world.complete(echo=True, prompt_logprobs=None, kv_transfer_params=None)
    assert len(prefiller.calls) == 1


# Bad requests


@in_a_world
async def test_a_bad_body_reaches_no_server(world):
    prefiller, decoder = await world.start()
    for body in b"", b"[]", b'{"a', b'{"\xff": 1}', b'{"a":' + b"[" * 10**5:
        status, reply = await world.post(COMPLETIONS, None, data=body)
        assert status == 400 and "JSON" in reply["error"]["message"]
    assert (await world.post("/v1/embeddings", {}))[1]["error"]["code"] == 404
    assert not prefiller.calls and not decoder.calls


@FLOWS
@in_a_world
async def test_a_clients_own_transfer_parameters_are_dropped(world, flow):
    backends = await world.start(*flow)
    theirs = {name: {"remote_host": "theirs"} for name in (KV, "ec_transfer_params")}
    for alone in {}, {"prompt_logprobs": 0}:
        body = json.dumps(theirs | alone | {"vllm_xargs": theirs | {"kept": 1}})
        for text in body, body.replace("params", "par\\u0061ms"):
            assert (await world.post(COMPLETIONS, None, data=text))[0] == 200
    bodies = [call.body for backend in backends for call in backend.calls]
    assert len(bodies) == 2 + 4 and "theirs" not in str(bodies)
    assert all(body["vllm_xargs"] == {"kept": 1} for body in bodies)


async def begin_upload(world, sent, length):
    """Returns the connection's reader and writer."""
    reader, writer = await asyncio.open_connection(*world.url.removeprefix("http://").split(":"))
    world.stack.callback(lambda: writer.transport.abort())  # a collected writer would close it
    writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode())
    for _ in range(sent >> 20):
        writer.write(bytes(2**20))
        await writer.drain()
    return reader, writer


async def status_from(reader):
    return int((await reader.readline()).split()[1])


@in_a_world
async def test_stalled_uploads_take_little_memory_and_keep_nobody_out(world, monkeypatch):
    monkeypatch.setattr(uploads, "SILENT_SECONDS", 600)
    await world.start()
    size = 113 * 2**20
    tracemalloc.start()
    world.stack.callback(tracemalloc.stop)
    stalled = [await begin_upload(world, size, size + 1) for _ in range(8)]
    assert [await status_from(reader) for reader, _ in stalled[:6]] == [503] * 6
    assert await world.metric("upload_bytes") <= 2 * size
    assert 2 * size < tracemalloc.get_traced_memory()[0] + 2**24 < 3 * size
    assert (await world.complete(prompt="a" * 2**19))[0] == 200
    newcomer, _ = await begin_upload(world, 2**26, 2**26)
    assert await status_from(newcomer) == 400  # so it has been read to its end
    assert await status_from(stalled[6][0]) == 503
    stalled[7][1].transport.abort()

    async def is_all_freed():
        return await world.metric("upload_bytes") == 0

    await until(is_all_freed)
    assert await status_from((await begin_upload(world, 0, 2**27 + 1))[0]) == 413


@pytest.mark.parametrize("limit", ["SILENT_SECONDS", "UPLOAD_SECONDS"])
@in_a_world
async def test_a_slow_upload_is_ended(world, monkeypatch, limit):
    monkeypatch.setattr(uploads, limit, 0.2)
    await world.start()
    reader, writer = await begin_upload(world, 0, 10**6)
    answer = asyncio.create_task(status_from(reader))
    while limit == "UPLOAD_SECONDS" and not (await asyncio.wait([answer], timeout=0.02))[0]:
        writer.write(b" ")
    assert await answer == 408


@pytest.mark.parametrize("side", [0, 1], ids=["prefiller", "decoder"])
@in_a_world
async def test_a_4xx_passes_unchanged(world, side):
    prefiller, decoder = backends = await world.start()
    backends[side].status = 429
    async with world.client.post(world.url + CHAT, json={"stream": True}) as reply:
        assert (reply.status, await reply.text()) == (429, f"no {backends[side].port}")
        assert (reply.headers["Retry-After"], reply.content_type) == ("7", "text/plain")
    assert (len(prefiller.calls), len(decoder.calls)) == (1, side)
    await until(lambda: prefiller.released == [Release(prefiller.calls[0].transfer_id)] * side)


# Choice


@in_a_world
async def test_the_least_loaded_is_chosen(world):
    *prefillers, one, other = await world.start(prefillers=2, decoders=2)
    one.gate.clear()
    other.gate.clear()
    streams = [await world.open_stream(prompt="a" * size) for size in (9000, 10, 10, 10)]
    assert (len(one.calls), len(other.calls)) == (1, 3)
    assert [len(prefiller.calls) for prefiller in prefillers] == [2, 2]  # idle ones take turns
    assert await world.metric("instance_load", role="prefill") == 0  # since the first chunks

    prefillers[0].gate.clear()
    stuck = asyncio.create_task(world.complete())
    await until(lambda: len(prefillers[0].calls) == 3)
    streams += [await world.open_stream() for _ in range(2)]
    assert [len(prefiller.calls) for prefiller in prefillers] == [3, 4]
    for backend in prefillers[0], one, other:
        backend.gate.set()
    await asyncio.gather(stuck, *(stream.read() for stream in streams))
    assert await world.metric("instance_load") == 0


# Faults


@FLOWS
@in_a_world
async def test_a_prefiller_that_dies_is_replaced_avoided_and_taken_back(world, flow):
    dying, spare, _ = await world.start(*flow, prefillers=2)
    dying.gate.clear()
    answer = asyncio.create_task(world.complete())
    await until(lambda: dying.calls)
    await dying.kill()
    assert (await answer)[0] == 200 and spare.calls[0].transfer_id == dying.calls[0].transfer_id
    for _ in range(3):
        await world.complete()
    assert len(spare.calls) == 4 and await world.metric("failures_total") == 1
    assert await world.metric("instance_up", instance=dying.address) == 0
    dying.gate.set()
    await dying.start()
    await world.has_health("ok")
    await world.complete()
    assert len(dying.calls) == 2 and await world.metric("served_alone_total") == 0


@FLOWS
@in_a_world
async def test_without_a_prefiller_the_decoder_serves_alone(world, flow, caplog):
    prefiller, decoder = await world.start(*flow, "--max-retries", "2")
    prefiller.has_connector = False
    statuses = [(await world.complete())[0]]
    prefiller.status = 500
    statuses += [(await world.complete())[0]]
    assert len(prefiller.calls) == 1 + 2
    await prefiller.kill()
    statuses += [(await world.complete())[0]]
    assert statuses == [200] * 3
    if flow:
        assert [status for status, _ in decoder.answers] == [503] * 3
    else:
        assert [call.params for call in decoder.calls] == [None] * 3
    assert await world.metric("served_alone_total", reason="no_offer") == 1
    assert await world.metric("served_alone_total", reason="no_prefiller") == 2
    assert f"itself: the prefill server at {prefiller.address} cannot be reached" in caplog.text
    await world.has_health("degraded")


@FLOWS
@in_a_world
async def test_a_decoder_that_dies_before_its_answer_is_replaced(world, flow):
    prefiller, dying, spare = await world.start(*flow, decoders=2)
    dying.gate.clear()
    answer = asyncio.create_task(world.complete())
    await until(lambda: dying.answers if flow else dying.calls)
    await dying.kill()
    assert await answer == (200, {"from": spare.port})
    assert len(prefiller.calls) == 2  # the first cache may have been read
    assert await world.metric("retries_total", role="decode") == 1

    spare.status = 500
    assert await world.complete() == (500, f"no {spare.port}")
    await spare.kill()
    status, reply = await world.complete()
    assert status == 503 and "cannot be reached" in reply["error"]["message"]
    assert (await world.get("/health"))[0] == 503
    await until(
        lambda: (
            {r.transfer_id for r in prefiller.released} == {c.transfer_id for c in prefiller.calls}
        )
    )


@pytest.mark.parametrize(
    ("fault", "flags", "cause"),
    [
        ("dies", (), "has broken the connection"),
        ("freezes", ("--health-timeout", "1"), "has not answered in time"),
        ("stalls", ("--timeout", "1"), "has sent nothing within"),
    ],
)
@in_a_world
async def test_a_stream_that_is_cut_short_ends_with_an_error(world, fault, flags, cause):
    _, decoder, spare = await world.start(*flags, decoders=2)
    decoder.gate.clear()
    stream = await world.open_stream()
    if fault == "dies":
        await decoder.kill()
    elif fault == "freezes":
        decoder.is_awake.clear()
        await world.post("/instances/remove", {"type": "decode", "instances": decoder.address})
    error, done, _ = (await stream.read()).split(b"\n\n")  # and not the half of an event
    message = json.loads(error.removeprefix(b"data: "))["error"]["message"]
    assert f"{decoder.address} {cause}" in message and done == b"data: [DONE]"
    assert not spare.calls and await world.metric("requests_total", status="502") == 1


@FLOWS
@in_a_world
async def test_a_client_that_leaves_ends_its_calls_and_frees_the_prefiller(world, flow):
    prefiller, decoder = await world.start(*flow)

    async def leave_in_the_prefill():
        prefiller.gate.clear()
        count, answer = len(prefiller.calls), asyncio.create_task(world.complete())
        await until(lambda: len(prefiller.calls) > count)
        answer.cancel()
        await until(lambda: prefiller.calls[-1].is_cancelled)
        prefiller.gate.set()
        return prefiller.calls[-1].transfer_id

    first = await leave_in_the_prefill()  # before the proxy knows the side channel
    decoder.gate.clear()
    (await world.open_stream()).close()
    assert prefiller.calls[1].params["aborted_request"] == [first]
    await until(lambda: decoder.calls[-1].is_cancelled)
    await until(lambda: Release(prefiller.calls[1].transfer_id) in prefiller.released)
    last = await leave_in_the_prefill()
    await until(lambda: Release(last) in prefiller.released)
    assert await world.metric("requests_total", status="499") == 3
    assert await world.metric("instance_load") == await world.metric("failures_total") == 0


@in_a_world
async def test_a_frozen_prefiller_is_given_up_and_not_called_again(world):
    prefiller, _ = await world.start("--health-timeout", "1")
    prefiller.is_awake.clear()
    assert [(await world.complete())[0] for _ in range(3)] == [200] * 3
    assert len(prefiller.calls) == 1 and await world.metric("served_alone_total") == 3
    prefiller.is_awake.set()
    await world.has_health("ok")
    await world.complete()
    assert len(prefiller.calls) == 2


@in_a_world
async def test_a_client_that_does_not_read_is_dropped(world):
    _, decoder = await world.start("--timeout", "1")
    stream = await world.open_stream(endless=True)
    await until(lambda: world.metric("requests_total", status="499"))
    assert await world.metric("failures_total") == 0 and len(decoder.calls) == 1
    stream.close()


# Keys


def showing(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize(("flags", "right"), [((), "ours"), (("--api-key", "a", "b"), "b")])
@in_a_world
async def test_the_proxys_key_is_lent_only_to_clients_with_one(world, monkeypatch, flags, right):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    world.key = "ours"
    prefiller, decoder = await world.start(*flags)
    for headers in {}, showing(""), showing("wrong"), {"Authorization": f"Basic {right}"}:
        for route in COMPLETIONS, CHAT:
            assert await world.post(route, {}, headers=headers) == (401, {"error": "Unauthorized"})
    assert (await world.get("/v1/models"))[0] == 401 and not prefiller.calls + decoder.calls
    assert (await world.post(CHAT, {}, headers=showing(right)))[0] == 200
    for backend in prefiller, decoder:
        assert backend.calls[0].headers.getall("Authorization") == ["Bearer ours"]
    await until(lambda: prefiller.released)
    change = {"type": "decode", "instances": prefiller.address}  # it would be sent the key
    for key, status in ("b", 401), ("ours", 200):
        assert (await world.post("/instances/add", change, headers=showing(key)))[0] == status


@pytest.mark.parametrize("key", ["", "theirs"])
@in_a_world
async def test_the_proxy_proves_itself_with_the_key_of_a_request(world, key):
    world.key = key
    prefiller, decoder = await world.start()
    decoder.gate.clear()
    answer = asyncio.create_task(world.post(COMPLETIONS, {}, headers=showing("theirs")))
    await until(lambda: decoder.calls)
    url = decoder.calls[0].params["metaserver"]

    async def hand_back(url, key):
        options = SimpleNamespace(link_seconds=5, lease_seconds=9, secrets=secrets_for([key]))
        body = {"do_remote_decode": True, "remote_request_id": "new", "token_ids": [4]}
        return await asyncio.to_thread(ask_for_prefill, url, body, options)

    assert "share no API key" in await hand_back(url, "other")
    assert "status 403" in await hand_back(f"{world.url}/reset_prefix_cache", key)
    assert len(prefiller.calls) == 1 and not prefiller.resets
    assert await hand_back(url, key) == prefiller.side_channel.address
    decoder.gate.set()
    await answer
    await until(lambda: Release("new") in prefiller.released)


# Operators


@pytest.mark.parametrize(
    ("text", "host"), [("Node-1.:80", "node-1."), ("10.0.0.1:80", "10.0.0.1"), ("[0::A]:80", "::a")]
)
def test_an_address_is_a_name_or_an_ip_with_a_port(text, host):
    assert parse_address(text) == (host, 80)


@pytest.mark.parametrize(
    "text", ["a/b:1", "a:1/b", "user@a:1", "a b:1", "a\n:1", "a..b:1", "a:0", "a:65536", "[::1]x:1"]
)
def test_a_malformed_address_is_refused(text):
    with pytest.raises(ValueError, match="is not host:port"):
        parse_address(text)


@in_a_world
async def test_instances_are_added_and_removed(world, caplog):
    prefiller, old = await world.start("--waiting-retry-interval", "0.3")
    new, late, never = await Backend(world).start(), Backend(world), Backend(world)
    old.gate.clear()
    stream = await world.open_stream()
    change = {"type": "decode", "instances": [new.address, late.address, never.address]}
    _, reply = await world.post("/instances/add", change)
    await late.start()
    assert reply["current_decode_instances"] == [old.address, new.address]
    assert f"{late.address} will be added" in reply["message"]
    await until(lambda: f"{never.address} does not answer" in caplog.text)
    _, reply = await world.post("/instances/remove", {"type": "decode", "instances": old.address})
    assert reply["current_decode_instances"] == [new.address, late.address]
    assert reply["current_prefill_instances"] == [prefiller.address]
    counts = {"status": "ok", "prefill_instances": 1, "decode_instances": 2}
    assert await world.get("/healthcheck") == (200, counts)
    assert {(await world.complete())[1]["from"] for _ in range(2)} == {new.port, late.port}
    assert await world.get("/v1/models") == (200, {"data": [{"id": new.address}]})
    old.gate.set()
    assert await stream.read() == b"".join(EVENTS[1:])  # what it had begun goes on
    for wrong in (
        {"type": "both"},
        {"instances": "host"},
        {"instances": ["a/b:1"]},
        {"instances": 1},
    ):
        assert (await world.post("/instances/remove", change | wrong))[0] == 400


@in_a_world
async def test_a_reset_goes_to_every_instance(world):
    prefiller, busy, dead = await world.start(decoders=2)
    assert (await world.post("/reset_prefix_cache?reset_external=true", None))[0] == 200
    assert prefiller.resets == busy.resets == dead.resets == [{"reset_external": "true"}]
    busy.can_reset = False
    await dead.kill()
    status, reply = await world.post("/reset_prefix_cache", None)
    assert (status, reply["failed"]) == (500, [f"http://{b.address}" for b in (busy, dead)])


@pytest.mark.parametrize(
    ("host", "key", "headers", "status"),
    [
        ("0.0.0.0", "", {"Authorization": "Bearer "}, 403),
        ("0.0.0.0", "right", {"Authorization": "Bearer wrong"}, 401),
        ("0.0.0.0", "right", {"Authorization": "Bearer right"}, 200),
        ("127.0.0.1", "right", {}, 401),
        ("127.0.0.1", "", {"Origin": "null"}, 403),
    ],
)
@in_a_world
async def test_changes_need_a_key_beyond_loopback(world, monkeypatch, host, key, headers, status):
    monkeypatch.setenv("ADMIN_API_KEY", key)
    prefiller, _ = await world.start(host=host)
    change = {"type": "prefill", "instances": prefiller.address}
    for route in "/reset_prefix_cache", "/instances/add", "/instances/remove":
        assert (await world.post(route, change, headers=headers))[0] == status
    assert (await world.get("/healthcheck"))[1]["prefill_instances"] == (status != 200)


@in_a_world
async def test_a_wildcard_host_needs_an_address_for_decoders(world):
    with pytest.raises(LaunchError, match="Add --advertise-host"):
        await world.start("--layerwise", host="0.0.0.0")
    backends = await world.start("--layerwise", "--advertise-host", "127.0.0.1", host="0.0.0.0")
    await world.post(CHAT, {})
    assert backends[1].calls[0].params["metaserver"].startswith(world.url)


# The commands


@in_a_world
async def test_the_command_serves_without_torch_and_ends_on_a_signal(world):
    prefiller, decoder = await Backend(world).start(), await Backend(world).start()
    flags = "--prefiller-ports", prefiller.port, "--decoder-ports", decoder.port, "--workers", 2

    def use():
        with serve([COMMAND, "proxy", *flags]) as server:
            assert server.post(COMPLETIONS, {}) == {"from": decoder.port}
            assert not any("torch" in part.path for part in server.process.memory_maps())
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(20) == 0
            return server.log.read_text()

    log = await asyncio.to_thread(use)
    assert "--workers has no effect" in log and "Traceback" not in log and prefiller.calls


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("proxy --decoder-ports 1 2", "Give a host for each port"),
        ("proxy --prefiller-hosts http://a", "with no scheme"),
        ("proxy --timeout nan", "not a number of seconds"),
        ("proxy --dtype float32", "unrecognized arguments: --dtype"),
        ("proxy", "cannot listen on port"),
        ("split model", "cannot listen on port"),
        ("split", "Name a model"),
        ("split model --decode-flags=--uds=a", "With --uds=a the proxy could not reach"),
        ("split model --kv-transfer-config []", "not a JSON object"),
        (
            "split model -tp 4 --decode-flags=-dp=2",
            "needs 4 devices and the decode server 8, and 8",
        ),
    ],
)
def test_a_wrong_command_is_refused(words, cause, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_CANN_DEVICE", "sim-a2")
    with bind("127.0.0.1", 0) as taken, pytest.raises(SystemExit, match="2"):
        taken.listen()
        monkeypatch.setattr(sys, "argv", ["", *words.split(), f"--port={taken.getsockname()[1]}"])
        sys.exit(cli.main())
    assert cause in capsys.readouterr().err
