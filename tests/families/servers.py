"""`vllm serve` on a node, and a client beside it."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from types import SimpleNamespace

from tests.families.forked_command import enter
from tests.families.nodes import wait_for

START_SECONDS = 240


class Server:
    def __init__(self, node, log):
        self.node, self._log = node, log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def exit_code(self):
        file = self._log.with_suffix(".code")
        return int(text) if file.exists() and (text := file.read_text()) else None

    def process(self, name):
        """By the name with which it logs."""
        return self.node.processes()[int(re.search(rf"\({name}\w* pid=(\d+)", self.log)[1])]

    def await_health(self):
        def is_healthy():
            assert self.exit_code is None, self.log
            with suppress(OSError), closing(self._connect()) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200

        wait_for(is_healthy, START_SECONDS, lambda: self.log)

    def complete(self, prompt, tokens, rank=None):
        """In the shape of vLLM's `RequestOutput`, as far as the judges read it."""
        with closing(self._connect()) as connection:
            reply = self._post(connection, prompt, tokens, rank, logprobs=5)
            (choice,) = json.load(reply)["choices"]
        reports = [
            {int(name.partition(":")[2]): SimpleNamespace(logprob=v) for name, v in top.items()}
            for top in choice["logprobs"]["top_logprobs"]
        ]
        assert len(reports) == tokens
        outputs = [SimpleNamespace(token_ids=choice["token_ids"], logprobs=reports)]
        return SimpleNamespace(prompt_token_ids=prompt, prompt_logprobs=None, outputs=outputs)

    def interrupt_a_stream(self, interrupt, rank=None):
        """The rest of a long answer, of which the first token came before `interrupt()`."""
        with closing(self._connect()) as connection:
            reply = self._post(connection, [5, 6, 7], 250, rank, stream=True, n=3, temperature=1)
            assert b"token_ids" in reply.readline()
            interrupt()
            connection.sock.settimeout(30)
            with suppress(HTTPException, ConnectionError):
                return reply.read().decode()
            return ""

    def _post(self, connection, prompt, tokens, rank, **options):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True} | options
        headers = {"Content-Type": "application/json"}
        headers |= {} if rank is None else {"X-data-parallel-rank": str(rank)}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        reply = connection.getresponse()
        assert reply.status == 200, reply.read().decode() + self.log
        return reply

    def _connect(self):
        def connect():
            enter(self.node.init, "net")  # this thread alone
            return socket.create_connection(("127.0.0.1", 8000), timeout=90)

        connection = HTTPConnection("127.0.0.1", 8000)
        with ThreadPoolExecutor(1) as thread:
            connection.sock = thread.submit(connect).result(100)
        return connection
