"""A decoder answers from a prefiller's cache as one server would, whatever their layouts."""

import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from vllm.multimodal.utils import encode_image_url

from tests.engines import ON_CPU, VOCABULARY
from tests.families.cases import DEVICE, covers, runs
from tests.families.layouts import assert_alike
from tests.families.servers import add_tokenizer
from tests.families.splitting import (
    BLOCK,
    assert_relays,
    await_free_blocks,
    compact,
    computed,
    relay,
    started,
)
from tests.families.vision_models import CAT, PICTURE

_EAGER = "--enforce-eager"
_TP, _PP = "--tensor-parallel-size", "--pipeline-parallel-size"
_DP = "--enable-expert-parallel --data-parallel-size"
# As a script for vllm-ascend has it.
_MOONCAKE = {
    "kv_connector": "MooncakeConnector",
    "kv_connector_module_path": "vllm_ascend.distributed.mooncake_connector",
    "kv_port": "30000",
    "engine_id": "0",
    "kv_connector_extra_config": {
        "prefill": {"dp_size": 1, "tp_size": 2},
        "decode": {"dp_size": 1, "tp_size": 1},
    },
}


@pytest.fixture
def served(tmp_path):
    return lambda folder: add_tokenizer(shutil.copytree(folder, tmp_path / "model"))


@covers("Qwen3", "P/D", on="cpu a2")
def test_mooncake_joins_the_heads_of_two_ranks(site, served, tiny):
    model = served(tiny("qwen3"))
    prefiller, decoder = started(
        site.prefiller(model, f"{_EAGER} {_TP} 2", _MOONCAKE, PHYSICAL_DEVICES="4,5"),
        site.decoder(model, "", _MOONCAKE),
    )
    assert_relays(model, prefiller, decoder)
    assert "KV transfers use mooncake, with the side channel at 10.77.0.1:30000" in prefiller.log


@covers("DeepSeek-V3", "P/D", on="cpu a2")
def test_a_quantized_decoder_drafts_from_a_latent_cache(site, served, drafted):
    target, config = drafted("mtp")
    model, flags = served(target), f"--quantization w8a8 -sc {compact(config)}"
    prefiller, decoder = started(
        site.prefiller(model, f"{_EAGER} {flags}"), site.decoder(model, flags)
    )

    def drafts():
        return [decoder.metric(f"vllm:spec_decode_num_{n}_tokens") for n in ("accepted", "draft")]

    def judge(outputs):
        accepted, drafted = drafts()
        alone = [decoder.complete(out.prompt_token_ids, 6, cache_salt="new") for out in outputs]
        assert_alike(outputs, alone, 1e-3 if ON_CPU else 0.25)
        assert accepted / drafted > 0.8 * (drafts()[0] - accepted) / (drafts()[1] - drafted) > 0

    assert_relays(model, prefiller, decoder, judge)
    assert "Recorded" in decoder.log and "lacks this server's drafter" not in decoder.log


@pytest.mark.parametrize(
    "transport",
    [
        pytest.param("tcp", marks=runs(on="cpu a2 310p", rare="cpu a2 310p")),
        pytest.param("mooncake", marks=runs(on="cpu a2", rare="cpu a2")),
    ],
)
def test_transfers_run_beside_steps_in_any_order(site, served, tiny, transport):
    model, transfer = served(tiny("qwen3")), {"kv_connector_extra_config": {"transport": transport}}
    servers = started(site.prefiller(model, _EAGER, transfer), site.decoder(model, "", transfer))

    def ask(seed):
        chance = random.Random(seed)
        time.sleep(chance.random() ** 3 / 10)
        prompt = chance.choices(range(VOCABULARY), k=chance.choice([2, BLOCK + 1, 300]))
        relay(*servers, prompt, chance.randint(1, 8))

    with ThreadPoolExecutor(3) as threads:
        count = len([*threads.map(ask, range(300), timeout=240)])
    await_free_blocks(*servers)
    assert computed(servers[1]) == count, servers[1].log


@runs(on="cpu a2 310p", rare="a2")
def test_two_ranks_divide_the_heads_of_a_pipeline_with_windows(site, served, tiny):
    model = served(tiny("qwen3" if DEVICE == "310p" else "qwen2-window"))  # it has no windows
    flags = "--no-disable-hybrid-kv-cache-manager"
    prefiller = site.prefiller(model, f"{_EAGER} {flags} {_PP} 2")
    assert_relays(model, *started(prefiller, site.decoder(model, f"{flags} {_TP} 2")))


@covers("Gemma 4 E2B", "P/D", on="cpu", rare="cpu")
def test_unlike_and_shared_caches_are_transferred(site, served, models):
    model = served(models("Gemma 4 E2B"))
    flags = f"{_EAGER} --no-disable-hybrid-kv-cache-manager"
    assert_relays(model, *started(site.prefiller(model, flags), site.decoder(model, flags)))


@runs(on="cpu a2", rare="a2")
def test_any_dp_rank_reads_from_any_other(site, served, models):
    model = served(models("Qwen3-MoE"))
    prefiller = site.prefiller(model, f"{_EAGER} {_DP} 2 {_TP} 2", {"kv_port": 30000})
    servers = started(prefiller, site.decoder(model, f"{_DP} 2"))
    assert_relays(model, *servers, ranks=[*product((1, 0), repeat=2)])


@runs(on="cpu")
def test_a_cache_is_read_only_for_the_same_image(site, qwen_vl, tmp_path):
    (template := tmp_path / "template").write_text(PICTURE + "{{ messages[0].content[1].text }}")
    flags = f"{_EAGER} --chat-template {template} --chat-template-content-format openai"
    flags += " --skip-mm-profiling"
    no_caches = "--no-enable-prefix-caching --mm-processor-cache-gb 0"  # vLLM then hashes no image
    decoder = site.decoder(qwen_vl, f"{flags} {no_caches}")
    prefiller, decoder = started(site.prefiller(qwen_vl, flags), decoder)

    def ask(server, angle, **options):
        image = {"url": encode_image_url(CAT.resize((168, 168)).rotate(angle))}
        parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is it?"}]
        with server.asking([{"role": "user", "content": parts}], 4, **options) as get_reply:
            return json.load(get_reply())

    for angle, transfers in (180, 0), (0, 1):
        offer = ask(prefiller, 0, kv_transfer_params={"do_remote_decode": True})
        answer = ask(decoder, angle, kv_transfer_params=offer["kv_transfer_params"])
        assert answer["choices"] == ask(prefiller, angle)["choices"]
        assert decoder.metric("vllm:cann_kv_transfers") == transfers
    assert "it saw other images" in decoder.log
