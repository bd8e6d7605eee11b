"""Sparse attention with drafts, with several ranks, and with caches that leave the engine."""

import shutil

import pytest
from vllm.config import CUDAGraphMode

from benchmarks.ranks import Ask
from tests.engines import (
    assert_matches_transformers,
    configure,
    generate,
    greedy,
    random_prompts,
    runner_of,
)
from tests.families import test_stores as stores
from tests.families.cases import DTYPE, covers, runs
from tests.families.layouts import assert_alike, assert_answers_as_one_rank, case, serve
from tests.families.servers import add_tokenizer
from tests.families.sparse_models import SPARSE, TOPK, save_as_modelslim, save_sparse
from tests.families.speculating import (
    COUNTING,
    W8A8_NEAR_TIE,
    assert_drafts_as_the_reference,
    assert_greedy,
    first_draft_rate,
    plain,
    speculating,
)
from tests.families.splitting import assert_relays, compact, started
from tests.families.test_speculation import TWO_REQUESTS, modes_of
from tests.families.test_stores import lmcache_alone  # noqa: F401
from tests.quantized import packed_layers
from vllm_cann.hardware.rank_table import Entry, RankTable
from vllm_cann.transfer.stores.caches import identity_of

DEEPSEEK, GLM = SPARSE
INT8 = {"enable_sparse_sfa_c8": True, "enable_sparse_li_c8": True}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """Its layers have caches of two sizes."""
    return save_sparse(GLM, tmp_path_factory.mktemp("glm"))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(DEEPSEEK, marks=covers(DEEPSEEK, "MTP", on="cpu a2", rare="cpu a2")),
        pytest.param(GLM, marks=covers(GLM, "MTP", on="cpu a2 a3", quick="cpu", rare="a3")),
    ],
)
def test_mtp_drafts_as_the_reference_does(drafted, log, name):
    target, config = drafted(f"{name} mtp")
    prompts = random_prompts([140, TOPK - 8])
    options = {"max_num_batched_tokens": 100, "compilation_config": TWO_REQUESTS}
    with speculating(target, config | {"index_share_for_mtp_iteration": True}, **options) as llm:
        outputs = generate(llm, prompts, [greedy(16), greedy(24)])
        state = runner_of(llm).state
        drafter = state.spec_decode.speculator
        for manager in state.graph_manager, drafter.graph_manager, drafter.decode_graph_manager:
            assert CUDAGraphMode.FULL in modes_of(manager)
    assert "index_share_for_mtp_iteration has no effect" in log()
    assert_drafts_as_the_reference(target, config, outputs)
    with plain(target) as judge:
        assert_greedy(judge, outputs)


@covers(GLM, "W8A8", "MTP", on="cpu a2", rare="a2")
def test_a_modelslim_checkpoint_may_quantize_the_indexer(drafted, tmp_path):
    target, config = drafted(f"{GLM} mtp")
    model = save_as_modelslim(target, tmp_path)
    with speculating(model, config, enforce_eager=True) as llm:
        outputs = generate(llm, random_prompts([140, 60]), greedy(16))
        quantized = {name.rpartition(".")[2] for name in packed_layers(llm) if "indexer" in name}
    assert quantized == {"wq_b"} and first_draft_rate(outputs) > 0.5
    with plain(target) as judge:
        assert_greedy(judge, outputs, near_tie=W8A8_NEAR_TIE)


@runs("cpu a3", rare="cpu a3")
def test_mtp_runs_while_another_dp_rank_idles(drafted):
    target, config = drafted(f"{GLM} mtp")
    long, *others = random_prompts([140, 60, 9])
    waves = [[Ask(long, greedy(12), 0)], [Ask(p, greedy(12), at) for at, p in enumerate(others)]]
    run = serve(target, "dp2 ep", waves=waves, speculative_config=config, **COUNTING)
    assert_drafts_as_the_reference(target, config, run.outputs)
    with plain(target) as judge:
        assert_greedy(judge, run.outputs)


@pytest.mark.parametrize(
    ("name", "layout", "keys"),
    [
        case(GLM, "tp2 dp2 ep", {}, on="cpu a2 a3", rare="a2 a3"),
        case(DEEPSEEK, "tp2 dp2 ep", {"enable_flashcomm1": True}, on="cpu a2 a3", rare="cpu a2 a3"),
        case(GLM, "pp2", {}, on="cpu a2", rare="cpu a2"),  # the first stage has the shared layer
        case(DEEPSEEK, "pp2 eager", {}, on="cpu a2", rare="cpu a2"),
    ],
)
def test_a_layout_answers_as_one_rank(models, name, layout, keys):
    assert_answers_as_one_rank(models(name), serve(models(name), layout, keys), layout)


@runs("cpu", rare="cpu")
def test_overlapped_batches_share_only_their_own_indices(models):
    waves = [[Ask(prompt, greedy(2, logprobs=5), 0) for prompt in random_prompts([150, 140])]]
    options = {"waves": waves, "max_num_batched_tokens": 300}
    run = serve(models(GLM), "tp2 eager", {"enable_dbo": True}, **options)
    assert run.ranks[0]["overlapped_steps"]
    assert_matches_transformers(models(GLM), DTYPE, run.outputs)


# Stores and transfers

STORED = random_prompts([133])  # whose last tokens select among 128 loaded keys
ROOM = {"max_model_len": 256, "num_gpu_blocks_override": 2 * 256 // stores.BLOCK}


@pytest.mark.parametrize(
    ("store", "keys"),
    [
        pytest.param("folder", {}, marks=runs("cpu a2", quick="cpu", rare="a2")),
        pytest.param("folder", INT8, marks=runs("cpu a2", rare="cpu")),
        pytest.param("lmcache", INT8, marks=[runs("cpu a2", rare="cpu a2"), stores.needs_lmcache]),
    ],
)
def test_a_store_gives_back_every_part(glm, tmp_path, lmcache_alone, store, keys):  # noqa: F811
    connector = stores.in_folder(tmp_path) if store == "folder" else stores.in_lmcache()
    with stores.serving(glm, additional_config={**keys}, **connector, **ROOM) as llm:
        generate(llm, STORED, greedy(1))
        cached = generate(llm, STORED, stores.SCORED)
        loaded = stores.again(llm, STORED)
    assert stores.hits(loaded) == stores.hits(cached) == [128]
    assert_alike(loaded, cached, 0)


@runs("cpu", quick="cpu")
def test_each_type_of_cache_has_its_own_place_in_a_store(glm):
    choices = {}, INT8, *({key: True} for key in INT8)
    configs = [configure(glm, max_model_len=256, additional_config={**keys}) for keys in choices]
    assert len({identity_of(config) for config in configs}) == len(choices)


@pytest.mark.parametrize(
    ("transport", "keys"),
    [
        pytest.param("tcp", {}, marks=covers(GLM, "P/D", on="cpu a2", rare="cpu a2")),
        pytest.param("datadist", INT8, marks=runs("a2", rare="a2")),
    ],
)
def test_a_decoder_reads_every_part(site, glm, tmp_path, transport, keys):
    model = add_tokenizer(shutil.copytree(glm, tmp_path / "model"))
    transfer = {"kv_connector_extra_config": {"transport": transport}}
    variables = {}
    if transport == "datadist":
        entries = ([Entry(site.nodes[n].address, 0, f"198.18.0.{n + 1}", n + 1)] for n in (0, 1))
        (path := tmp_path / "ranktable.json").write_text(RankTable(*entries).as_text())
        variables["DISAGGREGATED_PREFILL_RANK_TABLE_PATH"] = str(path)
    flags = f"--additional-config {compact(keys)}"
    prefiller, decoder = started(
        site.prefiller(model, f"--enforce-eager {flags}", transfer, **variables),
        site.decoder(model, flags, transfer, **variables),
    )

    def as_from_its_own_cache(outputs):
        alone = [prefiller.complete(out.prompt_token_ids, 6) for out in outputs]
        assert_alike(outputs, alone, 0.25)

    assert_relays(model, prefiller, decoder, as_from_its_own_cache if keys else None)
    assert f"KV transfers use {transport}" in prefiller.log
