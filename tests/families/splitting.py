"""Prefillers on one node and decoders on the other, and a proxy's work done by hand."""

import json
import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tests.engines import ON_CPU, assert_matches_transformers, random_prompts
from tests.families.cases import DTYPE
from tests.families.nodes import wait_for
from tests.families.servers import Server

BLOCK = 16 if ON_CPU else 128
_FLAGS = f"--dtype {DTYPE} --block-size {BLOCK} --max-model-len 400 --max-num-seqs 4"
_FLAGS += f" --max-num-batched-tokens 160 --kv-cache-memory-bytes {2**24} --api-server-count 1"
_GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [4]}


class Site:
    def __init__(self, commands, nodes, folder):
        self._commands, self.nodes, self.folder, self._ports = commands, nodes, folder, count(8001)
        self.key = ""  # of the servers that start from now on
        self._proxies = []  # which end with their node

    def prefiller(self, model, flags="--enforce-eager", transfer=None, port=None, **variables):
        return self._serve(0, "kv_producer", model, flags, transfer, port, variables)

    def decoder(self, model, flags="", transfer=None, port=None, **variables):
        if "--enforce-eager" not in flags:
            flags += f" -cc {compact(_GRAPHS)}"
        return self._serve(1, "kv_consumer", model, flags, transfer, port, variables)

    def proxy(self, prefiller, decoder, *flags):
        node, port = self.nodes[1], next(self._ports)
        words = ["proxy", "--host", node.address, "--port", port, *flags]
        for side, server in ("prefiller", prefiller), ("decoder", decoder):
            words += f"--{side}-hosts", server.host, f"--{side}-ports", server.port
        command = node.command(Path(sys.executable).with_name("vllm-cann"), *words)
        with (log := self.folder / f"proxy-{port}.log").open("w") as file:
            self._proxies.append(subprocess.Popen(command, stdout=file, stderr=file))
        return Server(node, log, node.address, port, self.key)

    @contextmanager
    def slowed(self, megabits):
        """From the prefillers to the decoders."""
        rule = (
            "qdisc",
            "add",
            "dev",
            "cable0",
            "root",
            "tbf",
            "rate",
            f"{round(1000 * megabits)}kbit",
        )
        self.nodes[0].run("tc", *rule, "burst", max(2**15, 500 * megabits), "latency", "200ms")
        try:
            yield
        finally:
            self.nodes[0].run("tc", "qdisc", "del", "dev", "cable0", "root")

    def bytes_sent(self):
        table = Path(f"/proc/{self.nodes[1].init}/net/dev").read_text()
        return int(re.search(r"cable1:\s*(\d+)", table)[1])

    def _serve(self, side, role, model, flags, transfer, port, variables):
        node, port = self.nodes[side], port or next(self._ports)
        transfer = {"kv_connector": "CannConnector", "kv_role": role} | (transfer or {})
        flags = f"{_FLAGS} --host {node.address} --port {port} {flags}"
        if self.key and role == "kv_producer":  # each side gets it in another way
            flags += f" --api-key {self.key}"
        elif self.key:
            variables = {"VLLM_API_KEY": self.key} | variables
        words = ["serve", model, *flags.split(), "--kv-transfer-config", json.dumps(transfer)]
        log = self.folder / f"{role}-{port}-{secrets.token_hex(4)}.log"
        self._commands.start(node, words, log, {"VLLM_HOST_IP": node.address} | variables)
        return Server(node, log, node.address, port, self.key)


def compact(value):
    """As one word among flags."""
    return json.dumps(value, separators=(",", ":"))


def started(*servers):
    for server in servers:
        server.await_health()
    return servers


def prefill(prefiller, prompt, rank=None, **options):
    """The `kv_transfer_params` for a decoder."""
    options["kv_transfer_params"] = {"do_remote_decode": True}
    return prefiller.ask(prompt, 1, rank, **options)["kv_transfer_params"]


def relay(prefiller, decoder, prompt, tokens=4, ranks=(None, None)):
    offer = prefill(prefiller, prompt, ranks[0])
    return decoder.complete(prompt, tokens, ranks[1], kv_transfer_params=offer)


def computed(server):
    """The prompt tokens that it has put through its model."""
    return server.metric("vllm:prompt_tokens_by_source", source="local_compute")


def await_free_blocks(*servers, seconds=20):
    def usage():
        return [server.metric("vllm:kv_cache_usage_perc") for server in servers]

    wait_for(lambda: not any(usage()), seconds, lambda: f"{usage()} of the blocks are in use")


def assert_relays(model, prefiller, decoder, judge=None, ranks=((None, None),)):
    """The decoder computes one token of each prompt. One takes several chunks and ends in a partial
    block, and the last needs only what follows a prefix that the decoder has."""
    long, *others = random_prompts([300, BLOCK + 1, 2, 40])
    before, outputs = computed(decoder), []
    for wave in [long, *others[:2]], [long[:290] + others[2]]:
        with ThreadPoolExecutor() as threads:
            answers = [
                threads.submit(relay, prefiller, decoder, prompt, 6, ranks[at % len(ranks)])
                for at, prompt in enumerate(wave)
            ]
            outputs += [answer.result(120) for answer in answers]
    await_free_blocks(prefiller, decoder)
    assert computed(decoder) - before == len(outputs), decoder.log
    assert decoder.metric("vllm:cann_kv_failures") == 0
    judge(outputs) if judge else assert_matches_transformers(model, DTYPE, outputs)
