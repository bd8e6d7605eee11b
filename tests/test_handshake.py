"""Side channels talk only to peers, which prove that they have the API key without sending it."""

import socket
import threading
from contextlib import ExitStack, closing, suppress

import pytest
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_cann.config import api_keys
from vllm_cann.config.api_keys import NO_KEY, own_secrets, secrets_for
from vllm_cann.transfer.protocol import VERSION, Ack, Challenge, Hello, Proof, Refusal, Release
from vllm_cann.transfer.wire import Channel, Listener, TransferError, tell

KEY = "a key that must not travel"
SECRETS = secrets_for([KEY])


@pytest.fixture
def listen():
    """Returns a side channel's address, and the messages that it has taken."""

    def listen(secrets, kind=Listener):
        def serve(channel):
            taken.append(channel.receive(Release))
            channel.send(Ack())

        taken = []
        return stack.enter_context(closing(kind("127.0.0.1", 0, 5, serve, secrets))).address, taken

    with ExitStack() as stack:
        yield listen


def bare(address):
    return Channel(socket.create_connection(address, 5), address, 5)


@pytest.mark.parametrize(
    ("callers", "listeners", "are_peers"),
    [
        ([""], [""], True),
        (["a", "b"], ["c", "b"], True),
        (["a"], ["b"], False),
        ([""], ["a"], False),
        (["a"], [""], False),
    ],
)
def test_peers_share_a_key(listen, callers, listeners, are_peers):
    address, taken = listen(secrets_for(listeners))
    if are_peers:
        tell(address, Release("t"), 5, secrets_for(callers))
    else:
        with pytest.raises(TransferError, match=r"not proved itself a peer.*same --api-key"):
            tell(address, Release("t"), 5, secrets_for(callers))
    assert taken == [Release("t")] * are_peers


def test_nothing_is_taken_before_the_handshake(listen):
    address, taken = listen(SECRETS)
    for message, words in (Release("t"), "malformed"), (Hello(VERSION + 1), "one release"):
        with bare(address) as channel, pytest.raises(TransferError, match=words):
            channel.ask(message, Ack)
    with bare(address) as channel:
        channel.send_bytes([memoryview((2**20).to_bytes(4))])
        assert "not 1 to 65536" in channel.receive(Refusal).reason
    assert not taken


def test_a_listener_that_only_echoes_is_told_nothing(listen):
    class Echo(Listener):
        def _admit(self, channel):
            channel.receive(Hello)
            channel.send(Challenge(bytes(32)))
            channel.send(channel.receive(Proof))

    address, taken = listen(NO_KEY, Echo)
    with pytest.raises(TransferError, match="does not have this server's API key"):
        tell(address, Release("t"), 5, SECRETS)
    assert not taken


def test_a_proof_holds_no_key_and_serves_once_at_one_address(listen):
    real, taken = listen(SECRETS)
    heard, is_done = [], threading.Event()

    class Relay(Listener):
        def _admit(self, caller):
            with bare(real) as callee, suppress(TransferError):
                for question, answer in (Hello, Challenge), (Proof, Proof | Refusal):
                    heard.append(caller.receive(question))
                    callee.send(heard[-1])
                    caller.send(callee.receive(answer))
            is_done.set()

    with pytest.raises(TransferError, match=f"it is {real}, and must be called by that"):
        tell(listen(NO_KEY, Relay)[0], Release("t"), 5, SECRETS)
    assert is_done.wait(5) and SECRETS[0] not in heard[1].macs and KEY not in repr(heard)
    with bare(heard[1].listener) as channel:  # the relay, so that the address is the same
        channel.ask(heard[0], Challenge)
        with pytest.raises(TransferError, match="share no API key"):
            channel.ask(heard[1], Proof)
    assert not taken


def test_the_keys_are_those_that_vllm_takes(monkeypatch):
    parser = make_arg_parser(FlexibleArgumentParser())
    monkeypatch.setenv("VLLM_API_KEY", "variable")
    for line, keys in (
        ([], ["variable"]),
        (["--api-key", "a", "b"], ["a", "b"]),
        (["--api-key", "a", "--api_key=b"], ["b"]),
        (["--api-key", ""], [""]),
    ):
        monkeypatch.setenv(api_keys.VARIABLE, "")  # so that the parser's value is undone too
        monkeypatch.delenv(api_keys.VARIABLE)
        assert parser.parse_args(line).api_key == (keys if line else None)
        assert own_secrets() == secrets_for(keys)
