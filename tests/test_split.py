"""`vllm-cann split`, as a user runs it."""

import json
import os
import signal
import subprocess
import urllib.request
from contextlib import suppress
from dataclasses import replace
from urllib.error import HTTPError

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.servers import serve
from tests.engines import VOCABULARY, save_tiny
from tests.families.nodes import wait_for
from tests.test_proxy import COMMAND
from vllm_cann.proxy.server import bind

AS_FOR_USERS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_LOGGING_LEVEL": "INFO"}
QUESTION = [{"role": "user", "content": " ".join(map(str, range(10, 80)))}]
PROMPTS = [" ".join(map(str, range(100, 140))), "7 8 9"]


@pytest.fixture
def model(tmp_path):
    """Its words are numbers."""
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}3 {{ message.content }} 4 {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    return save_tiny("qwen3", tmp_path)


def read(url):
    with urllib.request.urlopen(url, timeout=60) as reply:
        return reply.read().decode()


def computed(server):
    families = text_string_to_metric_families(read(f"{server.url}/metrics"))
    (family,) = (f for f in families if f.name == "vllm:prompt_tokens_by_source")
    return sum(s.value for s in family.samples if s.labels["source"] == "local_compute")


def answers(server, salt, samples):
    """Of a stream, and of two prompts at once. The salt keeps earlier caches out."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0, timeout=120)
    options = {"model": client.models.list().data[0].id, "max_tokens": 8, "seed": 1}
    options["extra_body"] = {"cache_salt": salt, "return_token_ids": True}
    chunks = client.chat.completions.create(messages=QUESTION, stream=True, **options)
    tokens = [
        token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", 0) or ()
    ]
    choices = client.completions.create(prompt=PROMPTS, n=samples, **options).choices
    return [tokens, *(choice.token_ids for choice in choices)]


def assert_gone(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(is_alive, processes)), 20, lambda: f"Of {processes}, some live")


def test_both_flows_answer_as_one_server_without_recomputing(model):
    flags = "--enforce-eager", "--max-model-len", 128, "--api-key", "key"
    command = COMMAND, "split", model, *flags, "--decode-flags=--max-model-len 96"
    with serve(command, AS_FOR_USERS | {"OPENAI_API_KEY": "key"}) as split:
        health = json.loads(read(f"{split.url}/health"))
        (first,), (second,) = health["prefill"], health["decode"]
        prefiller, decoder = (replace(split, url=f"http://{at}") for at in (first, second))
        flags = "--prefiller-ports", first.split(":")[1], "--decoder-ports", second.split(":")[1]
        with serve([COMMAND, "proxy", "--layerwise", *flags]) as layerwise:
            for name, proxy, samples in ("prefill first", split, 2), ("layerwise", layerwise, 2):
                start = computed(decoder)
                expected = answers(decoder, f"{name}, alone", samples)
                before = computed(decoder)
                assert len(expected) == 1 + 2 * samples and all(expected) and before - start > 100
                assert answers(proxy, name, samples) == expected
                assert computed(decoder) - before == len(expected)  # each prompt's last token
        assert decoder.metric("vllm:cann_kv_transfers_total") == 10

        with pytest.raises(HTTPError, match="401") as refusal:
            split.post("/v1/completions", {"prompt": PROMPTS})
        assert json.load(refusal.value) == {"error": "Unauthorized"}
        client = openai.OpenAI(base_url=f"{split.url}/v1", api_key="key", max_retries=0)
        with pytest.raises(openai.BadRequestError, match="96"):  # by the decoder, after the prefill
            client.completions.create(model=model, prompt=[9] * 100, max_tokens=1)
        usage = "vllm:kv_cache_usage_perc"
        wait_for(lambda: not prefiller.metric(usage), 20, lambda: "The prefiller holds blocks")

        processes = split.processes()
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        log = split.log.read_text()
        assert "Traceback" not in log and "ERROR" not in log and "[decode] " in log
        split.process.send_signal(signal.SIGINT)
        assert split.process.wait(60) == 0
        assert_gone(processes)


@pytest.mark.parametrize(
    ("victim", "kind", "status", "last_words"),
    [
        ("kv_consumer", signal.SIGKILL, 1, "The decode server has been ended by signal 9"),
        ("split", signal.SIGTERM, 0, ""),
        ("split", signal.SIGKILL, -9, ""),
    ],
)
def test_the_end_of_one_ends_all(victim, kind, status, last_words, tmp_path):
    with bind("127.0.0.1", 0) as probe:
        command = [COMMAND, "split", tmp_path, "--port", str(probe.getsockname()[1])]
    (tmp_path / "serve.yaml").write_text("tensor-parallel-size: 3")
    command += ["--config", tmp_path / "serve.yaml"]
    variables = {"VLLM_CANN_DEVICE": "sim-a2", "ASCEND_RT_VISIBLE_DEVICES": "1,2,3,5,6"}
    command += ["--prefill-flags=-tp 1"]
    with psutil.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE) as split:
        try:
            wait_for(lambda: split.num_threads() >= 3, 60, lambda: "No servers have started")
            servers = split.children()
            roles = {"kv_consumer" if "kv_consumer" in str(s.cmdline()) else "": s for s in servers}
            devices = [roles[r].environ()["ASCEND_RT_VISIBLE_DEVICES"] for r in ("", "kv_consumer")]
            assert devices == ["1", "2,3,5,6"]
            roles.get(victim, split).send_signal(kind)
            assert last_words in split.communicate(timeout=60)[1].decode()
            assert split.returncode == status
            assert_gone(servers)
        finally:
            with suppress(psutil.NoSuchProcess):
                split.kill()


def test_device_ids_on_one_side_are_warned_about(tmp_path):
    with bind("127.0.0.1", 0) as probe:
        command = [COMMAND, "split", tmp_path, "--port", str(probe.getsockname()[1])]
    command += ["--decode-flags=--device-ids 1"]
    variables = os.environ | {"VLLM_CANN_DEVICE": "sim-a2"}
    with psutil.Popen(command, env=variables, stderr=subprocess.PIPE) as split:
        try:
            wait_for(lambda: split.num_threads() >= 3, 60, lambda: "No servers have started")
        finally:
            split.terminate()
        assert b"Only one server has --device-ids" in split.communicate(timeout=60)[1]
