"""OpenVINO GenAI's continuous batching, behind as much of the completions API as the race uses.

It runs in OpenVINO's own environment. Prompts are token ids, decoding is greedy and ignores the end
of text, and a reply holds only the count of new tokens.
"""

import argparse
import itertools
import json
import queue
import threading
from concurrent.futures import Future
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openvino
import openvino_genai

REPLY_LIMIT_SECONDS = 600


class Engine:
    def __init__(self, folder: str) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size = 2  # in GB, as vLLM's CPU back end has
        scheduler.max_num_batched_tokens = 2048
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
        self._arrivals = queue.SimpleQueue()
        self._running = {}
        self._request_ids = itertools.count()

    def complete(self, prompt: list[int], new_tokens: int) -> int:
        """How many tokens were made. Any thread may call this."""
        tokens = openvino.Tensor(np.array([prompt], np.int64))
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        self._arrivals.put((tokens, config, reply := Future()))
        return reply.result(REPLY_LIMIT_SECONDS)

    def run(self) -> None:
        while True:
            self._admit()
            if self._running:
                self._pipeline.step()
                self._answer_finished()

    def _admit(self) -> None:
        with suppress(queue.Empty):
            while True:
                tokens, config, reply = self._arrivals.get(block=not self._running, timeout=1)
                request_id = next(self._request_ids)
                self._running[reply] = self._pipeline.add_request(request_id, tokens, config)

    def _answer_finished(self) -> None:
        for reply, handle in list(self._running.items()):
            if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                reply.set_result(sum(len(output.generated_ids) for output in handle.read_all()))
                del self._running[reply]


class Handler(BaseHTTPRequestHandler):
    timeout = 60  # of a read or a write
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._reply({})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        made = self.server.engine.complete(body["prompt"], body["max_tokens"])
        self._reply({"usage": {"completion_tokens": made}})

    def _reply(self, body: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # a connection that finds the queue full is retried a second later
    engine: Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    engine = Engine(arguments.folder)
    server = Server((arguments.host, arguments.port), Handler)
    server.engine = engine
    threading.Thread(target=server.serve_forever, daemon=True).start()
    engine.run()  # on the main thread, so that an error ends the process and fails its requests


if __name__ == "__main__":
    main()
