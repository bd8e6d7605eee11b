"""`vllm serve` on a simulated chip, as a user runs it, against transformers."""

import json
import re
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from benchmarks.servers import serve
from tests.engines import assert_matches_transformers, random_prompts
from tests.families.cases import runs
from tests.hub import SMOLLM, downloaded
from tests.test_server import AS_FOR_USERS, QUESTION, VLLM

FLAGS = ("--max-num-batched-tokens", 64, "--max-num-seqs", 4, "--enable-prompt-tokens-details")


def complete(server, prompts):
    """The replies in the shape of `LLM.generate`'s, and how many prompt tokens were cached."""
    body = {"prompt": prompts, "max_tokens": 6, "temperature": 0, "logprobs": 5}
    body |= {"ignore_eos": True, "return_tokens_as_token_ids": True, "return_token_ids": True}
    reply, outputs = server.post("/v1/completions", body), []
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        reports = [
            {int(name.split(":")[1]): SimpleNamespace(logprob=value) for name, value in top.items()}
            for top in choice["logprobs"]["top_logprobs"]
        ]
        completion = SimpleNamespace(token_ids=choice["token_ids"], logprobs=reports)
        outputs.append(
            SimpleNamespace(prompt_token_ids=prompt, prompt_logprobs=None, outputs=[completion])
        )
    return outputs, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("smollm", (), marks=runs("a2 310p", quick="a2", rare="310p")),
        pytest.param(
            "qwen3", ("--distributed-executor-backend", "mp"), marks=runs("a2", rare="a2")
        ),
        pytest.param("qwen3", ("--enforce-eager",), marks=runs("a3", rare="a3")),
    ],
    ids=lambda value: " ".join(value) or "graphs" if isinstance(value, tuple) else value,
)
def test_chunks_and_prefix_hits_match_transformers(tiny, chip, name, flags):
    model = downloaded(SMOLLM) if name == "smollm" else tiny(name)
    first, *others = random_prompts([150, 1, 20])
    variables = AS_FOR_USERS | {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}  # as is usual
    with serve([VLLM, "serve", model, "--tokenizer", SMOLLM, *FLAGS, *flags], variables) as server:
        outputs, _ = complete(server, [first])
        hit, cached = complete(server, [first[:140]])
        outputs += hit + complete(server, [first[:129], *others])[0]
        assert cached == 128
        if name == "smollm" and not flags:
            chat_as_a_user(server)
        log = server.log.read_text()
    assert "Traceback" not in log and "ERROR" not in log and "has no effect" not in log
    assert f"Running on npu:0, an {chip}" in log and "This chip is simulated" in log
    assert bool(re.search(r"Recorded \d+ graphs", log)) != ("--enforce-eager" in flags)
    assert_matches_transformers(model, chip.dtypes[0], outputs)


def chat_as_a_user(server):
    def answer(**options):
        body = {"messages": QUESTION, "max_tokens": 12, "temperature": 0} | options
        return server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]

    with pytest.raises(HTTPError, match="400"):
        answer(structured_outputs={"regex": "(unclosed"})
    assert "Paris" in answer(response_format={"type": "text"})
    assert re.fullmatch(r"\d{3}", answer(structured_outputs={"regex": r"\d{3}"}, temperature=1))
    assert json.loads(answer(structured_outputs={"json": {"type": "boolean"}})) in (True, False)
