"""One stream with n-gram speculation against one without, through HTTP.

The two servers take turns at each prompt. A speed counts the answer's tokens over the whole
request, its prompt included.

The speculating server drafts 7 tokens from n-grams of 3 to 6. Each task has 20 model-written
prompts, in prompts.toml, and an answer has up to 128 tokens.
"""

import argparse
import json
import signal
import statistics
import sys
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.race import MODEL, WIDTHS, print_row
from benchmarks.servers import Server, serve, wait_until_idle

PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text())
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 7,
    "prompt_lookup_min": 3,
    "prompt_lookup_max": 6,
}
MOST_TOKENS = 128


class Answer(NamedTuple):
    text: str
    tokens: int
    seconds: float


def ask(server: Server, prompt: str) -> Answer:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": MOST_TOKENS}
    start = time.perf_counter()
    reply = server.post("/v1/chat/completions", body | {"temperature": 0})
    text, tokens = reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]
    return Answer(text, tokens, time.perf_counter() - start)


def speed(*answers: Answer) -> float:
    return sum(answer.tokens for answer in answers) / sum(answer.seconds for answer in answers)


def accepted_tokens(server: Server) -> float:
    return server.metric("vllm:spec_decode_num_accepted_tokens_total")


def drafted_tokens(server: Server) -> float:
    return server.metric("vllm:spec_decode_num_draft_tokens_total")


def compare(task: str, servers: tuple[Server, Server]) -> None:
    def timed(server: Server, prompt: str) -> Answer:
        wait_until_idle(servers)
        return ask(server, prompt)

    accepted, drafted = -accepted_tokens(servers[1]), -drafted_tokens(servers[1])
    pairs = [[timed(server, prompt) for server in servers] for prompt in PROMPTS[task]]
    accepted, drafted = accepted + accepted_tokens(servers[1]), drafted + drafted_tokens(servers[1])
    plain, ours = zip(*pairs, strict=True)
    ratios = [speed(with_drafts) / speed(without) for without, with_drafts in pairs]
    print_row(
        task,
        f"{speed(*plain):.1f}",
        f"{speed(*ours):.1f}",
        f"{speed(*ours) / speed(*plain):.2f}",
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{accepted:.0f} of {drafted:.0f}",
        f"{accepted / sum(answer.tokens for answer in ours):.0%}",
        f"{sum(one.text == other.text for one, other in pairs)} of {len(pairs)}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", choices=WIDTHS, default="16-bit")
    parser.add_argument("--speculative-config", default=json.dumps(NGRAM), metavar="JSON")
    arguments = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL]
    command += WIDTHS[arguments.weights].flags
    with ExitStack() as stack:
        plain = stack.enter_context(serve(command))
        ours = stack.enter_context(
            serve([*command, "--speculative-config", arguments.speculative_config])
        )
        for server in plain, ours:
            ask(server, "Say this five times: the servers are warming up.")
        titles = "plain, tokens/s", "with drafts", "ratio", "by prompt", "drafts accepted"
        print_row("", *titles, "share of tokens", "same answers")
        for task in PROMPTS:
            compare(task, (plain, ours))
    print(f"{MODEL}, {arguments.weights}, {arguments.speculative_config}")


if __name__ == "__main__":
    main()
