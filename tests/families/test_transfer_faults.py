"""Faults between real servers, under load through both of the proxy's flows. Each request must end
with the right tokens or a clear error, and every block must come back."""

import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import msgspec
import pytest

from tests.engines import random_prompts, save_tiny, with_other_projections
from tests.families.cases import runs
from tests.families.nodes import two_nodes, wait_for
from tests.families.servers import add_tokenizer
from tests.families.splitting import Site, await_free_blocks, computed, prefill, relay, started
from vllm_cann.config.api_keys import secrets_for
from vllm_cann.transfer import protocol
from vllm_cann.transfer.protocol import Ack, Address, Announcement, Check, LeaseRequest, Release
from vllm_cann.transfer.wire import Channel, TransferError

pytestmark = runs(on="cpu")

PROMPTS, TOKENS = random_prompts([200, 170, 33]), 8
_LIMITS = {"ASCEND_TRANSFER_TIMEOUT": "2000", "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": "6"}
_HEALTH = "--health-interval", 0.2, "--health-timeout", 5


def tokens_of(answer):
    return answer["choices"][0]["token_ids"]


def fresh():
    """Options under which no server has any of the prompt."""
    return {"cache_salt": secrets.token_hex(8)}


class Deployment:
    def __init__(self, site, model, connector):
        self.site, self.model, self._transfer = site, model, {"kv_connector": connector}
        self.prefiller = site.prefiller(model, transfer=self._transfer, **_LIMITS)
        self.decoder = site.decoder(model, transfer=self._transfer, **_LIMITS)
        sides = self.prefiller, self.decoder
        self.proxies = [site.proxy(*sides, *_HEALTH, *flow) for flow in ((), ("--layerwise",))]
        started(*sides, *self.proxies)
        self.answers = [tokens_of(self.decoder.ask(prompt, TOKENS)) for prompt in PROMPTS]
        self.assert_recovers()

    def restart(self, side):
        options = {"transfer": self._transfer, "port": getattr(self, side).port}
        setattr(self, side, *started(getattr(self.site, side)(self.model, **options, **_LIMITS)))

    @contextmanager
    def load(self):
        """Yields the errors that the clients have got. It ends once they all have had an answer."""
        errors, is_over = [], threading.Event()

        def keep_asking(client):
            for turn in count(client):
                proxy, at = self.proxies[client % 2], turn % len(PROMPTS)
                with proxy.asking(PROMPTS[at], TOKENS, **fresh()) as get_reply:
                    answer = json.load(get_reply())
                if "error" in answer:
                    errors.append(answer["error"]["message"])
                else:
                    assert tokens_of(answer) == self.answers[at]
                if is_over.wait(0.05):
                    return

        with ThreadPoolExecutor() as threads:
            clients = [threads.submit(keep_asking, client) for client in range(4)]
            try:
                yield errors
            finally:
                is_over.set()
            for client in clients:
                client.result(60)

    @contextmanager
    def amid_transfers(self):
        """The link is so slow that none of the long prompts' can have ended."""
        with self.site.slowed(megabits=8), self.load() as errors:
            start = self.site.bytes_sent()
            wait_for(lambda: self.site.bytes_sent() > start + 200_000, 30, lambda: self.decoder.log)
            yield errors

    def assert_recovers(self):
        def is_known(proxy):
            return proxy.metric("cann_proxy_instance_up") == 2

        await_free_blocks(self.prefiller, self.decoder)
        wait_for(lambda: all(map(is_known, self.proxies)), 30, lambda: self.proxies[0].log)
        before = computed(self.decoder)
        for proxy in self.proxies:
            assert tokens_of(proxy.ask(PROMPTS[0], TOKENS, **fresh())) == self.answers[0]
        await_free_blocks(self.prefiller, self.decoder)
        assert computed(self.decoder) == before + 2, self.decoder.log
        assert "Traceback" not in self.prefiller.log + self.decoder.log

    def failures(self):
        return self.decoder.metric("vllm:cann_kv_failures")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return add_tokenizer(save_tiny("qwen3", tmp_path_factory.mktemp("model")))


def deploy(commands, model, folder, connector, key=""):
    with two_nodes() as nodes:
        site = Site(commands, nodes, folder)
        site.key = key
        yield Deployment(site, model, connector)


@pytest.fixture(scope="module")
def plain(commands, model, tmp_path_factory):
    yield from deploy(commands, model, tmp_path_factory.mktemp("tcp"), "CannConnector", "key")


@pytest.fixture(scope="module")
def mooncake(commands, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mooncake")
    yield from deploy(commands, model, folder, "MooncakeLayerwiseConnector")


@pytest.fixture(params=["plain", "mooncake"])
def either(request):
    return request.getfixturevalue(request.param)


def test_a_prefiller_dies_before_and_during_transfers_and_comes_back(either):
    offer, before = prefill(either.prefiller, PROMPTS[1]), either.failures()
    with either.amid_transfers() as errors:
        either.prefiller.kill()
        wait_for(lambda: either.failures() > before, 30, lambda: either.decoder.log)
        late = either.decoder.ask(PROMPTS[1], TOKENS, kv_transfer_params=offer, **fresh())
        either.restart("prefiller")
    assert tokens_of(late) == either.answers[1] and not errors
    either.assert_recovers()


def test_a_cut_link_leaves_the_prompts_to_the_decoder(either):
    node, before = either.site.nodes[0], either.failures()
    try:
        with either.amid_transfers() as errors:
            node.run("ip", "link", "set", "cable0", "down")
    finally:
        node.run("ip", "link", "set", "cable0", "up")
    assert either.failures() > before and not errors
    either.assert_recovers()


def test_a_decoder_dies_during_transfers_and_comes_back(plain):
    with plain.amid_transfers() as errors:
        plain.decoder.kill()
    assert errors and all("decode server" in error for error in errors), errors
    plain.restart("decoder")
    plain.assert_recovers()


def test_clients_leave_during_transfers(plain):
    expired = plain.prefiller.metric("vllm:cann_kv_expired")
    with plain.amid_transfers() as errors:
        for proxy in plain.proxies:
            for size in 0, 20_000, 400_000:
                with proxy.asking(PROMPTS[0], 100, stream=True, n=2, **fresh()):
                    goal = plain.site.bytes_sent() + size
                    wait_for(lambda goal=goal: plain.site.bytes_sent() >= goal, 30, str)
    assert not errors
    plain.assert_recovers()
    assert plain.prefiller.metric("vllm:cann_kv_expired") == expired  # so they were released


def test_lists_of_prompts_and_several_samples_are_all_read(plain):
    before = computed(plain.decoder)
    for proxy in plain.proxies:
        answer = proxy.ask(PROMPTS, TOKENS, n=2, temperature=1, top_k=1, **fresh())
        assert [choice["token_ids"] for choice in answer["choices"]][::2] == plain.answers
    await_free_blocks(plain.prefiller, plain.decoder, seconds=3)
    assert computed(plain.decoder) - before == 12


def test_a_request_that_needs_no_blocks_frees_the_prefillers(plain):
    prompt, expired = PROMPTS[2], plain.prefiller.metric("vllm:cann_kv_expired")
    plain.decoder.ask(prompt, 1)
    moved = plain.decoder.metric("vllm:cann_kv_bytes")
    relay(plain.prefiller, plain.decoder, prompt)  # all its full blocks, and one token
    offer = prefill(plain.prefiller, prompt)
    with plain.decoder.asking(prompt, 10**6, kv_transfer_params=offer) as get_reply:
        assert get_reply().status == 400
    await_free_blocks(plain.prefiller)
    assert plain.prefiller.metric("vllm:cann_kv_expired") == expired
    assert plain.decoder.metric("vllm:cann_kv_bytes") == moved


def test_blocks_that_nobody_reads_expire_and_are_then_recomputed(plain):
    options, expired = fresh(), plain.prefiller.metric("vllm:cann_kv_expired")
    offer = prefill(plain.prefiller, PROMPTS[0], **options)
    assert plain.prefiller.metric("vllm:kv_cache_usage_perc") > 0
    await_free_blocks(plain.prefiller)
    assert plain.prefiller.metric("vllm:cann_kv_expired") == expired + 1
    answer = plain.decoder.ask(PROMPTS[0], TOKENS, kv_transfer_params=offer, **options)
    assert tokens_of(answer) == plain.answers[0] and "holds no such prompt" in plain.decoder.log


def test_stray_messages_harm_no_request(plain):
    options = fresh()
    offer = prefill(plain.prefiller, PROMPTS[0], **options)
    address, ticket = Address(offer["remote_host"], offer["remote_port"]), "never seen"

    def channel():
        link = Channel(plain.site.nodes[1].connect(*address), address, 10)
        link.shake_hands(secrets_for([plain.site.key]))
        return link

    def framed(body):
        return len(body).to_bytes(4) + body

    with plain.load() as errors:
        for early_or_repeated in [Release(ticket)] * 2 + [Announcement(ticket, "", address)]:
            with channel() as link:
                link.ask(early_or_repeated, Ack)
        for message, words in [
            (LeaseRequest(offer["remote_request_id"], "other", "", 0, 1), "no such"),
            (Check(True), "malformed"),
        ]:
            with channel() as link, pytest.raises(TransferError, match=words):
                link.ask(message, Ack)
        wrong_type = msgspec.msgpack.encode({"type": "Release", "transfer_id": 5})
        for data in b"\xff" * 4, framed(b"\x91" * 10**5), framed(b"\xc1"), framed(wrong_type):
            with channel() as link:
                link.send_bytes([memoryview(data)])
                assert "sent a" in link.receive(protocol.Refusal).reason
        with channel() as link:
            link.send_bytes([memoryview(framed(b"cut short")[:6])])
        failures = plain.failures()
        for _ in "read", "late":
            answer = plain.decoder.ask(PROMPTS[0], TOKENS, kv_transfer_params=offer, **options)
            assert tokens_of(answer) == plain.answers[0]
            options = fresh()
        for wrong in {"remote_host": "10.77.0.1", "remote_port": "many"}, {"metaserver": 3}:
            wishes = {"do_remote_prefill": True} | wrong
            answer = plain.decoder.ask(PROMPTS[0], TOKENS, kv_transfer_params=wishes)
            assert tokens_of(answer) == plain.answers[0]
    assert not errors and plain.failures() == failures + 1
    plain.assert_recovers()


def test_a_decoder_of_another_kind_reads_nothing_and_says_why(plain, tmp_path):
    site, tuned = plain.site, with_other_projections(plain.model, tmp_path)
    failing = {"kv_load_failure_policy": "fail"}
    decoders = {
        "has other weights": site.decoder(tuned, "--enforce-eager"),
        "rms_norm_eps is 1e-06": site.decoder(plain.model, '--hf-overrides {"rms_norm_eps":0.1}'),
        "--block-size is 16, and this server's is 32": site.decoder(plain.model, "--block-size 32"),
    }
    strict = site.decoder(plain.model, "--enforce-eager --dtype bfloat16", failing)
    started(strict, *decoders.values())
    with plain.load() as errors:
        for words, decoder in decoders.items():
            answer = relay(plain.prefiller, decoder, PROMPTS[0]).outputs[0].token_ids
            assert answer == tokens_of(decoder.ask(PROMPTS[0], 4, **fresh()))
            assert words in decoder.log and decoder.metric("vllm:cann_kv_bytes") == 0
        offer = prefill(plain.prefiller, PROMPTS[0])
        with strict.asking(PROMPTS[0], 4, kv_transfer_params=offer) as get_reply:
            reply = get_reply()
            assert reply.status == 500
            assert "--dtype is float32, and this server's is bfloat16" in reply.read().decode()
    await_free_blocks(strict, *decoders.values(), plain.prefiller, seconds=3)
    assert not errors
    for decoder in strict, *decoders.values():
        decoder.kill()


def test_a_preempted_request_goes_back_to_a_prefiller(plain):
    keys = '--additional-config {"recompute_scheduler_enable":true}'
    decoder = plain.site.decoder(plain.model, f"--num-gpu-blocks-override 30 {keys}")
    started(decoder, proxy := plain.site.proxy(plain.prefiller, decoder))
    prompts = random_prompts([100, 90, 80])
    answers = [choice["token_ids"] for choice in proxy.ask(prompts, 150)["choices"]]
    assert answers == [c["token_ids"] for c in plain.decoder.ask(prompts, 150)["choices"]]
    await_free_blocks(plain.prefiller, decoder, seconds=3)
    back = decoder.metric("vllm:cann_kv_handed_back")
    assert back == proxy.metric("cann_proxy_handed_back") > 0
    assert decoder.metric("vllm:cann_kv_transfers") == back + len(prompts)
    decoder.kill()


def test_a_list_of_prompts_may_overfill_the_prefiller(plain):
    flags = "--enforce-eager --num-gpu-blocks-override 30"
    prefiller = plain.site.prefiller(plain.model, flags)  # which would hold blocks for minutes
    started(prefiller, proxy := plain.site.proxy(prefiller, plain.decoder))
    answer = proxy.ask([PROMPTS[0], PROMPTS[1], *random_prompts([200, 210], 1)], TOKENS, **fresh())
    assert [choice["token_ids"] for choice in answer["choices"]][:2] == plain.answers[:2]
    await_free_blocks(prefiller, plain.decoder, seconds=3)
    assert prefiller.metric("vllm:cann_kv_expired") == 2
    prefiller.kill()


def test_only_a_failed_read_restarts_mooncake(mooncake):
    def restarts():
        return mooncake.decoder.log.count("Mooncake restarts")

    before, offer = restarts(), prefill(mooncake.prefiller, PROMPTS[0])
    mooncake.decoder.ask(PROMPTS[1], 2, kv_transfer_params=offer, **fresh())  # refused unread
    assert restarts() == before
    offer, site = prefill(mooncake.prefiller, PROMPTS[0], **(options := fresh())), mooncake.site
    with site.slowed(megabits=0.3):
        answer = mooncake.decoder.ask(PROMPTS[0], TOKENS, kv_transfer_params=offer, **options)
    assert tokens_of(answer) == mooncake.answers[0] and restarts() == before + 1
    mooncake.assert_recovers()
