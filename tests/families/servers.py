"""`vllm serve` on a node, and a client beside it."""

import json
import os
import re
import signal
import socket
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from tests.engines import VOCABULARY
from tests.families.nodes import wait_for

START_SECONDS = 240


def add_tokenizer(folder):
    """Without one, a server reports no log-probabilities."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return str(folder)


class Server:
    def __init__(self, node, log, host="127.0.0.1", port=8000, key=""):
        self.node, self._log, self.host, self.port = node, log, host, port
        self.key = key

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

    def kill(self):
        """All its processes at once, as if its host had lost power."""
        os.killpg(self.process("APIServer").pid, signal.SIGKILL)
        wait_for(lambda: self.exit_code is not None, 30, lambda: self.log)

    def await_health(self):
        def is_healthy():
            assert self.exit_code is None, self.log
            with suppress(OSError), closing(self._connect()) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200

        wait_for(is_healthy, START_SECONDS, lambda: self.log)

    def metric(self, name, **labels):
        """Summed over its other labels."""
        with closing(self._connect()) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (s for f in families for s in f.samples if s.name in (name, f"{name}_total"))
        return sum(sample.value for sample in samples if sample.labels.items() >= labels.items())

    @contextmanager
    def asking(self, prompt, tokens, rank=None, **options):
        """Yields a function that waits for the reply. The client leaves at the block's end."""
        key, route = ("messages", "/chat") if isinstance(prompt[0], dict) else ("prompt", "")
        body = {key: prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True} | options
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        headers |= {} if rank is None else {"X-data-parallel-rank": str(rank)}
        with closing(self._connect()) as connection:
            connection.request("POST", f"/v1{route}/completions", json.dumps(body), headers)
            with connection.sock.dup() as link:  # a reply would keep the connection open
                yield connection.getresponse
                with suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)

    def ask(self, prompt, tokens, rank=None, **options):
        with self.asking(prompt, tokens, rank, **options) as reply:
            return json.load(self._good(reply()))

    def complete(self, prompt, tokens, rank=None, **options):
        """In the shape of vLLM's `RequestOutput`, as far as the judges read it."""
        (choice,) = self.ask(prompt, tokens, rank, logprobs=5, **options)["choices"]
        reports = [
            {int(name.partition(":")[2]): SimpleNamespace(logprob=v) for name, v in top.items()}
            for top in choice["logprobs"]["top_logprobs"]
        ]
        assert len(reports) == tokens
        outputs = [SimpleNamespace(token_ids=choice["token_ids"], logprobs=reports)]
        return SimpleNamespace(prompt_token_ids=prompt, prompt_logprobs=None, outputs=outputs)

    def interrupt_a_stream(self, interrupt, rank=None):
        """The rest of a long answer, of which the first token came before `interrupt()`."""
        with self.asking([5, 6, 7], 250, rank, stream=True, n=3, temperature=1) as get_reply:
            reply = self._good(get_reply())
            assert b"token_ids" in reply.readline()
            interrupt()
            with suppress(HTTPException, ConnectionError):
                return reply.read().decode()
            return ""

    def _good(self, reply):
        assert reply.status == 200, reply.read().decode() + self.log
        return reply

    def _connect(self):
        connection = HTTPConnection(self.host, self.port)
        connection.sock = self.node.connect(self.host, self.port)
        return connection
