"""`vllm serve`, as a user runs it, through the OpenAI client."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from benchmarks.servers import serve
from tests.hub import SMOLLM, downloaded

VLLM = Path(sys.executable).with_name("vllm")
AS_FOR_USERS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_LOGGING_LEVEL": "INFO"}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    with serve([VLLM, "serve", downloaded(SMOLLM)], AS_FOR_USERS) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=120)


def chat(client, **options):
    options = {"messages": QUESTION, "max_tokens": 24, "temperature": 0} | options
    return client.chat.completions.create(model=SMOLLM, **options)


def answer(client, **options):
    return chat(client, **options).choices[0].message.content


def test_it_starts_with_a_clean_log_and_on_the_tuned_path(server):
    log = server.log.read_text()
    assert "Traceback" not in log and "ERROR" not in log and "has no effect" not in log
    assert re.search(r"Running on cpu, with \w+ kernels", log) and "Recorded 28 graphs" in log


def test_its_processes_listen_only_on_loopback(server):
    sockets = [socket for process in server.processes() for socket in process.net_connections()]
    addresses = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
    assert addresses == {"127.0.0.1"}


def test_chat_streamed_and_whole(client):
    whole = answer(client)
    assert "Paris" in whole
    assert whole == "".join(c.choices[0].delta.content or "" for c in chat(client, stream=True))


def test_concurrent_clients_get_what_each_gets_alone(client):
    def ask(seed):
        return answer(client, temperature=1, seed=seed, max_tokens=8 + seed)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == [ask(seed) for seed in range(6)]


def test_several_choices_with_logprobs(client):
    reply = chat(client, n=3, temperature=1.5, seed=1, logprobs=True, top_logprobs=4)
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert {len(t.top_logprobs) for c in reply.choices for t in c.logprobs.content} == {4}


def test_echo_scores_the_prompt(client):
    options = {"prompt": "One, two, three, four", "max_tokens": 1, "echo": True, "logprobs": 1}
    scores = client.completions.create(model=SMOLLM, **options).choices[0].logprobs.token_logprobs
    assert scores[0] is None and len(scores) == 8 and scores[6] > -1 > scores[1]


def test_bad_words_and_min_tokens(client):
    assert "Paris" not in answer(client, extra_body={"bad_words": ["Paris"]})
    assert chat(client, max_tokens=60).usage.completion_tokens < 50
    assert chat(client, max_tokens=60, extra_body={"min_tokens": 50}).usage.completion_tokens >= 50


def test_rules_that_leave_no_token_are_the_clients_error(server, client):
    (token,) = server.post("/tokenize", {"prompt": "Paris"})["tokens"]
    for field, value in ("bad_words", ["Paris"]), ("structured_outputs", {"choice": ["yes"]}):
        with pytest.raises(openai.BadRequestError, match=f"allowed_token_ids and {field}"):
            chat(client, extra_body={"allowed_token_ids": [token], field: value})


def test_structured_output(client):
    fields = {"city": {"enum": ["Paris", "Rome"]}, "large": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    format = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    requests = [
        {"response_format": format, "max_tokens": 60},
        {"extra_body": {"structured_outputs": {"regex": r"\d{3}-[a-c]{2}"}}, "temperature": 1},
        {"extra_body": {"structured_outputs": {"choice": ["yes", "no"]}, "min_tokens": 10}},
        {"response_format": {"type": "text"}},
    ]
    with ThreadPoolExecutor(4) as pool:
        place, code, choice, text = pool.map(lambda options: answer(client, **options), requests)
    assert json.loads(place).keys() >= fields.keys()
    assert re.fullmatch(r"\d{3}-[a-c]{2}", code)
    assert choice in ("yes", "no") and "Paris" in text


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": ""},
        {"prompt": [5, 10**6]},
        {"prompt": [5, -3]},
        {"prompt": [5] * 9000},
        {"max_tokens": 0},
        {"max_tokens": 10**6},
        {"temperature": -1},
        {"top_p": 0},
        {"n": 0},
        {"logprobs": 1000},
        {"logit_bias": {"1000000": 1}},
        {"seed": 2**70},
        {"top_k": 2**70},
        {"repetition_detection": {"max_pattern_size": 2**70, "min_count": 2}},
        {"min_tokens": 100},
        {"allowed_token_ids": [10**6]},
        {"stop_token_ids": [10**6], "min_tokens": 2},
        {"bad_words": [""]},
        {"thinking_token_budget": 5},
        {"structured_outputs": {"json": {"type": "nonsense"}}},
        {"structured_outputs": {"regex": "(unclosed"}},
    ],
    ids=lambda options: str(options)[:50],
)
def test_an_invalid_request_gets_400_and_the_engine_lives(client, options):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model=SMOLLM, prompt="Hi", max_tokens=4, extra_body=options)
    assert answer(client, max_tokens=1)


def test_a_client_that_leaves_is_aborted(server, client):
    def running():
        metrics = client.get(f"{server.url}/metrics", cast_to=str)
        return float(re.search(r"^vllm:num_requests_running\S* (\S+)", metrics, re.M)[1])

    with chat(client, stream=True, max_tokens=8000, extra_body={"ignore_eos": True}) as stream:
        assert len([chunk for chunk, _ in zip(stream, range(5), strict=False)]) == 5
        assert running() == 1
    deadline = time.monotonic() + 20  # far less than 8,000 tokens take
    while running():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def run_vllm(*arguments):
    options = {"capture_output": True, "text": True, "timeout": 300}
    done = subprocess.run([VLLM, *map(str, arguments)], env=os.environ | AS_FOR_USERS, **options)
    assert done.returncode == 0 and "Traceback" not in done.stdout + done.stderr, done


@pytest.mark.long
@pytest.mark.rare
def test_vllm_bench_serve_counts_the_tokens_that_the_server_made(server, tmp_path):
    before = server.metric("vllm:generation_tokens_total")
    run_vllm(
        *("bench", "serve", "--base-url", server.url, "--model", SMOLLM, "--num-prompts", 4),
        *("--dataset-name", "random", "--random-input-len", 16, "--random-output-len", 5),
        *("--ignore-eos", "--save-result", "--result-dir", tmp_path),
    )
    (result,) = (json.loads(file.read_text()) for file in tmp_path.glob("*.json"))
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (4, 0, 20)
    assert server.metric("vllm:generation_tokens_total") - before == 20


@pytest.mark.long
@pytest.mark.rare
def test_vllm_run_batch_answers_as_the_server_does(client, tmp_path):
    body = {"model": SMOLLM, "messages": QUESTION, "max_tokens": 24, "temperature": 0}
    bodies = {"good": body, "bad": body | {"max_tokens": 10**6}}
    route = {"method": "POST", "url": "/v1/chat/completions"}
    lines = (json.dumps({"custom_id": name, **route, "body": bodies[name]}) for name in bodies)
    requests, replies = tmp_path / "requests.jsonl", tmp_path / "replies.jsonl"
    requests.write_text("\n".join(lines))
    run_vllm("run-batch", "--model", SMOLLM, "-i", requests, "-o", replies)
    found = {
        r["custom_id"]: r["response"] for r in map(json.loads, replies.read_text().splitlines())
    }
    assert found["good"]["body"]["choices"][0]["message"]["content"] == answer(client)
    assert found["bad"]["status_code"] == 400
