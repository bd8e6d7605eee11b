"""LoRA. Each result is held to the model with its adapter merged in."""

import dataclasses
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import openai
import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters
from transformers import AutoModelForImageTextToText
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from benchmarks.servers import serve
from tests.dequantized import reference_model
from tests.engines import (
    assert_replayed,
    configure,
    engine,
    greedy,
    random_prompts,
    runner_of,
)
from tests.families.cases import DTYPE, covers
from tests.families.hybrid_models import save_hybrid
from tests.families.lora_adapters import (
    ATTENTION,
    PROJECTIONS,
    TABLES,
    Adapter,
    assert_each_matches,
    base_model,
    beside,
    generate_with,
    logits_of,
    make_adapter,
    merged,
    rewrite,
    write,
)
from tests.families.mla_models import save_latent
from tests.families.moe_models import save_moe
from tests.families.vision_models import CAT, PICTURE, assert_sees_as_transformers, byte_tokenizer
from tests.quantized import assert_is_near_float, checkpoint, has_short_sums
from vllm_cann.errors import LaunchError

SMALL = {"max_num_seqs": 4, "enable_lora": True, "max_loras": 2, "dtype": DTYPE}
SMALL["compilation_config"] = {"cudagraph_capture_sizes": [4]}
O_PROJ = "model.layers.0.self_attn.o_proj"


def assert_graphs_ran(llm, *variants):
    """Those with adapters' products, those without, or both."""
    assert {desc.has_lora for desc in runner_of(llm).state.graph_manager.steps if desc.mode} == {
        *variants
    }
    assert_replayed(llm)


def sample(llm, adapters):
    """They end at different steps, so that padded rows hold what a larger batch left there."""
    params = [greedy(count, logprobs=5) for count in (9, 12, 5, 7)[: len(adapters)]]
    return generate_with(llm, random_prompts([140, 7, 30, 3])[: len(adapters)], adapters, params)


def problem_of(output):
    (completion,) = output.outputs
    assert completion.finish_reason == "error" and not completion.token_ids
    return completion.stop_reason


def pair(name=O_PROJ, inputs=512, outputs=128, rank=8, value=0.1):
    a, b = torch.full((rank, inputs), value), torch.ones(outputs, rank)
    return {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}


def damaged(folder, file, change):
    request, path = write(folder, pair()), folder / file
    path.write_bytes(change(path.read_bytes()))
    return request


def pickled(folder):
    request = write(folder, pair())
    (folder / "adapter_model.safetensors").unlink()
    torch.save(pair(), folder / "adapter_model.bin")
    return request


def with_more_weights(folder):
    request = write(folder, pair())
    (folder / "new_embeddings.safetensors").touch()
    return request


def with_tensor(name, *shape):
    return partial(write, tensors=pair() | {name: torch.ones(shape)})


def missing(folder):
    request = write(folder, pair())
    shutil.rmtree(folder)
    return request


def assert_only_its_own_table_loads(llm, base, table, folder):
    """It may have been rounded to another float type, but not one token may have been trained."""
    weight, name = base.get_submodule(table).weight.half(), f"{table}.base_layer.weight"
    adapter = make_adapter(folder / "saved", base, 8, ["o_proj"])
    assert llm.llm_engine.add_lora(rewrite(adapter, {name: weight}).request)
    llm.llm_engine.remove_lora(adapter.request.lora_int_id)
    weight[-1, -1] += 0.02
    with pytest.raises(Exception, match=f"saved weight of {table} differs"):
        llm.llm_engine.add_lora(rewrite(adapter, {name: weight}).request)


# What the error says, and how to make the adapter in a folder.
BAD = {
    "No adapter found": missing,
    "weights file is damaged": partial(
        damaged, file="adapter_model.safetensors", change=lambda data: data[:-100]
    ),
    "adapter_config.json is damaged": partial(
        damaged, file="adapter_config.json", change=lambda data: data[:-5]
    ),
    "pickled": pickled,
    r"needs \[rank, 512\]": partial(write, tensors=pair(inputs=64)),
    "greater than max_lora_rank": partial(write, tensors=pair(rank=300), r=300),
    "has rank 300, and --max-lora-rank": partial(write, tensors=pair(rank=300)),
    "layers.7.self_attn.o_proj, which": partial(write, tensors=pair(O_PROJ.replace("0", "7"))),
    "needs two matrices": partial(write, tensors=dict([pair().popitem()])),
    "not finite": partial(write, tensors=pair(value=torch.nan)),
    "no LoRA weights": partial(write, tensors={}),
    "DoRA": partial(write, tensors=pair(), use_dora=True),
    "own score head": partial(
        write, tensors=pair() | {"score.weight": torch.ones(2, 128)}, task_type="SEQ_CLS"
    ),
    "weight of lm_head differs": with_tensor("lm_head.weight", 500, 128),
    "weight of model.embed_tokens differs": with_tensor("model.embed_tokens.weight", 504, 128),
    "bias of lm_head differs": with_tensor("lm_head.base_layer.bias", 500),
    "own model.norm weight": with_tensor("model.norm.weight", 128),
    "o_proj bias": with_tensor(f"{O_PROJ}.base_layer.bias", 128),
    "trainable_tokens_delta": with_tensor("model.embed_tokens.trainable_tokens_delta", 2, 128),
    "new_embeddings.safetensors": with_more_weights,
    "modules_to_save": partial(write, tensors=pair(), modules_to_save=["lm_head"]),
    "sets arrow_config": partial(write, tensors=pair(), arrow_config={"top_k": 3}),
    'peft_type is "ADALORA"': partial(write, tensors=pair(), peft_type="ADALORA"),
    '"use_rslora" has "maybe"': partial(write, tensors=pair(), use_rslora="maybe"),
    'Write "use_rslora"': partial(write, tensors=pair(), use_rsLoRA=True),
}


@covers("Qwen3", "LoRA", on="cpu a2 a3 310p", quick="cpu a2")
class TestOneEngine:
    @pytest.fixture(scope="class")
    def base(self, tiny):
        return base_model(tiny("qwen3"))

    @pytest.fixture(scope="class")
    def llm(self, tiny):
        options = {"max_lora_rank": 256, "enable_lora_embedding_modules": True}
        with engine(tiny("qwen3"), **SMALL, **options, max_num_batched_tokens=160) as llm:
            yield llm

    def test_adapters_and_the_base_share_batches_chunks_and_graphs(self, llm, base, tmp_path):
        adapters = [
            make_adapter(tmp_path / "all", base, 64, PROJECTIONS + TABLES),
            None,
            make_adapter(tmp_path / "few", base, 5, ("v_proj", "up_proj"), rslora=True),
            make_adapter(tmp_path / "wide", base, 256, ATTENTION),  # waits for a slot, and evicts
        ]
        prompts = random_prompts([150, 7, 30, 140])
        alone = generate_with(llm, prompts[1:2], [None], greedy(3, logprobs=5))
        assert_graphs_ran(llm, False)
        outputs = generate_with(llm, prompts, adapters, greedy(5, logprobs=5))
        assert_graphs_ran(llm, False, True)
        assert len(llm.llm_engine.list_loras()) == 2
        again = generate_with(llm, prompts[:1] * 2, adapters[:2], greedy(2, logprobs=5))
        assert again[0].num_cached_tokens and not again[1].num_cached_tokens
        outputs, adapters = alone + outputs + again, [None, *adapters, *adapters[:2]]
        assert_each_matches(partial(merged, base), DTYPE, outputs, adapters)

    def test_each_kind_of_layer_takes_an_adapter(self, llm, base, tmp_path):
        adapters = [make_adapter(tmp_path / n, base, 8, (n,)) for n in PROJECTIONS + TABLES]
        prompts = random_prompts([9] * len(adapters))
        outputs = generate_with(llm, prompts, adapters, greedy(3, logprobs=10))
        assert_each_matches(partial(merged, base), DTYPE, outputs, adapters)

    def test_an_edited_configuration_means_what_it_says(self, llm, base, tmp_path):
        texts = {"use_rslora": "false", "use_dora": "False", "r": "8", "lora_alpha": 16.0}
        patterns = {"r": 2, "lora_alpha": 1, "rank_pattern": {"[qkvo]_proj": 8}}
        edits = [
            texts | {"encoding": "utf-8-sig"},
            patterns | {"alpha_pattern": {"self_attn.*": 16}, "encoding": "utf-16"},
        ]
        adapters = [
            rewrite(make_adapter(tmp_path / str(at), base, 8, ATTENTION), **edit)
            for at, edit in enumerate(edits)
        ]
        assert_each_matches(partial(merged, base), DTYPE, sample(llm, adapters), adapters)

    @pytest.mark.parametrize("table", ["model.embed_tokens", "lm_head"])
    def test_a_saved_table_must_be_the_models(self, llm, base, table, tmp_path):
        assert_only_its_own_table_loads(llm, base, table, tmp_path)

    def test_the_digest_follows_the_content_alone(self, llm, base, tmp_path):
        def digest(request):
            llm.llm_engine.add_lora(request)
            return manager.digest(request.lora_int_id)

        manager = runner_of(llm).lora.manager
        first = digest(write(tmp_path / "a", pair()))
        assert digest(write(tmp_path / "b", pair())) == first
        assert digest(write(tmp_path / "a", pair(value=0.2))) != first
        request = write(tmp_path / "a", pair(), lora_alpha=9)
        assert digest(request) != first
        llm.llm_engine.remove_lora(request.lora_int_id)
        assert manager.digest(request.lora_int_id) is None

    @pytest.mark.parametrize("words", BAD)
    def test_a_bad_adapter_fails_alone_and_says_why(self, llm, words, tmp_path):
        bad, prompts = BAD[words](tmp_path / "bad"), random_prompts([5, 6])
        with pytest.raises(Exception, match=words):
            llm.llm_engine.add_lora(bad)
        failed, served = generate_with(llm, prompts, [bad, None], greedy(2))
        assert re.search(words, problem_of(failed))
        assert len(served.outputs[0].token_ids) == 2
        assert bad.lora_int_id not in llm.llm_engine.list_loras()

    def test_a_mended_adapter_meets_no_prefix_of_its_failure(self, llm, base, tmp_path):
        bad, prompts = missing(tmp_path / "late"), random_prompts([200], seed=1)
        assert problem_of(generate_with(llm, prompts, [bad], greedy(2))[0])
        adapter = make_adapter(tmp_path / "late", base, 8)
        outputs = generate_with(llm, prompts, [bad], greedy(6, logprobs=10))
        assert not outputs[0].num_cached_tokens
        assert_each_matches(partial(merged, base), DTYPE, outputs, [adapter])

    def test_requests_wait_for_the_slot_beside_a_pinned_adapter(self, llm, base, tmp_path):
        pinned, *adapters = (make_adapter(tmp_path / name, base, 8) for name in "abcd")
        core, number = llm.llm_engine, pinned.request.lora_int_id
        assert core.add_lora(pinned.request) and core.pin_lora(number)
        outputs = sample(llm, adapters)
        assert core.remove_lora(number)
        assert_each_matches(partial(merged, base), DTYPE, outputs, adapters)

    def test_adapters_are_replaced_pinned_and_removed(self, llm, base, tmp_path):
        old, new, other, third = (make_adapter(tmp_path / name, base, 8) for name in "abcd")
        core, number, prompts = llm.llm_engine, old.request.lora_int_id, random_prompts([9])
        ask = lambda adapter: generate_with(llm, prompts, [adapter], greedy(6, logprobs=10))  # noqa: E731
        outputs = ask(old)
        outputs += ask(LoRARequest("a", number, new.request.path, load_inplace=True))
        assert core.add_lora(other.request) and core.pin_lora(number)
        assert core.pin_lora(other.request.lora_int_id)
        assert "Pinned adapters leave no slot" in problem_of(ask(third)[0])
        assert core.remove_lora(number) and core.remove_lora(other.request.lora_int_id)
        assert not core.list_loras()
        outputs += ask(third)
        assert_each_matches(partial(merged, base), DTYPE, outputs, [old, new, third])


def gate_and_up_alone(folder, base):
    """Stacked, with a scaling of their own."""
    both = make_adapter(folder, base, 4, ["experts"], fused_experts=True)
    tensors = {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): tensor.clone()
        for name, tensor in load_file(folder / "adapter_model.safetensors").items()
        if ".base_layer" in name
    }
    config = {"r": 4, "lora_alpha": 1, "alpha_pattern": {"experts.gate_up_proj": 8}}
    request = write(folder, tensors, target_parameters=["mlp.experts.gate_up_proj"], **config)
    return Adapter(request, {n: change for n, change in both.changes.items() if "gate_up" in n})


@covers("Qwen3-MoE", "LoRA", quick="cpu")
def test_experts_take_adapters_in_both_layouts(tmp_path):
    base = base_model(model := save_moe("Qwen3-MoE", tmp_path / "model"))
    adapters = [
        make_adapter(tmp_path / "each", base, 8, ("experts",)),
        None,
        make_adapter(tmp_path / "stacked", base, 5, ("experts", "gate"), fused_experts=True),
        gate_and_up_alone(tmp_path / "half", base),
    ]
    with engine(model, **SMALL | {"max_loras": 3}, max_expert_lora_rank=8) as llm:
        outputs = sample(llm, adapters)
        assert_graphs_ran(llm, False, True)
        with pytest.raises(Exception, match="rank 9, and --max-expert-lora-rank is 8"):
            wide = pair("model.layers.0.mlp.experts.3.up_proj", 128, 64, rank=9)
            llm.llm_engine.add_lora(write(tmp_path / "wide", wide))
    assert_each_matches(partial(merged, base), DTYPE, outputs, adapters)


@covers("DeepSeek-V3", "LoRA", on="cpu a2")
def test_latent_attention_takes_adapters_around_what_it_absorbs(tmp_path):
    base = base_model(model := save_latent("DeepSeek-V3", tmp_path / "model"))
    targets = "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "up_proj"
    adapters = [make_adapter(tmp_path / "a", base, 8, targets), None]
    with engine(model, **SMALL) as llm:
        outputs = sample(llm, adapters)
        assert_graphs_ran(llm, False, True)
        with pytest.raises(Exception, match=r"kv_b_proj.* cannot adapt"):
            llm.llm_engine.add_lora(make_adapter(tmp_path / "b", base, 8, ["kv_b_proj"]).request)
    assert_each_matches(partial(merged, base), DTYPE, outputs, adapters)


@covers("Granite 4.0-H", "LoRA", on="cpu")
def test_a_hybrid_takes_adapters(tmp_path):
    base = base_model(model := save_hybrid("granite", tmp_path / "model"))
    adapters = [make_adapter(tmp_path / "a", base, 8, (*ATTENTION, "in_proj", "out_proj")), None]
    with engine(model, **SMALL) as llm:
        outputs = sample(llm, adapters)
        assert_graphs_ran(llm, False, True)
    assert_each_matches(partial(merged, base), DTYPE, outputs, adapters)


@covers("Qwen3-MoE", "W8A8", "LoRA", on="cpu a2")
def test_quantized_experts_take_adapters(tmp_path):
    base = base_model(model := save_moe("Qwen3-MoE", tmp_path / "model"))
    adapter = make_adapter(tmp_path / "a", base, 8, ("experts",))
    adapter.merged_into(base).save_pretrained(tuned := tmp_path / "merged")
    prompts, params = random_prompts([140, 90]), greedy(8, logprobs=5, prompt_logprobs=5)
    with engine(model, **SMALL, quantization="w8a8", max_expert_lora_rank=8) as llm:
        outputs = generate_with(llm, prompts, [adapter] * 2, params)
        assert_graphs_ran(llm, True)
        assert_only_its_own_table_loads(llm, base, "lm_head", tmp_path)
    assert_is_near_float(str(tuned), 8, outputs, has_short_sums(8))


@covers("Qwen3", "W8A8", "LoRA")
def test_a_quantized_base_takes_adapters(tmp_path):
    base = reference_model(checkpoint("w8a8"))
    shapes = type(base)(base.config).requires_grad_(False)
    for weight in shapes.parameters():
        weight.normal_(std=0.12)
    adapters = [make_adapter(tmp_path / "a", shapes, 64), None]
    adapters.append(make_adapter(tmp_path / "b", shapes, 8, ("k_proj", "up_proj")))
    dtype = "bfloat16" if DTYPE == "float32" else DTYPE  # in which rounding errs measurably
    with engine(checkpoint("w8a8"), **SMALL | {"dtype": dtype}, max_lora_rank=64) as llm:
        outputs = sample(llm, adapters)
        assert_graphs_ran(llm, False, True)
        for table in TABLES:
            left_out = make_adapter(tmp_path / table, shapes, 8, ("k_proj", table))
            with pytest.raises(Exception, match=f"{table}, .* --enable-lora-embedding-modules"):
                llm.llm_engine.add_lora(left_out.request)

    def judge(adapter, dtype):
        return beside(reference_model(checkpoint("w8a8"), dtype=dtype), adapter)

    assert_each_matches(judge, dtype, outputs, adapters)


@covers("Qwen3", "LoRA", "compiled", on="a2")
def test_one_compiled_graph_serves_adapters_and_the_base(tiny, tmp_path, log):
    base = base_model(tiny("qwen3"))
    adapters = [make_adapter(tmp_path / "a", base, 16, ("embed_tokens", "q_proj", "down_proj"))]
    adapters += [None, make_adapter(tmp_path / "b", base, 8, ["down_proj"])]
    graphs = {"cudagraph_capture_sizes": [4], "cudagraph_specialize_lora": False}
    options = {"additional_config": {"enable_npugraph_ex": True}, "compilation_config": graphs}
    options["lora_target_modules"] = ["embed_tokens", "q_proj", "down_proj"]
    before = counters["stats"]["unique_graphs"]
    with engine(tiny("qwen3"), **SMALL | options) as llm:
        outputs = sample(llm, adapters)
        assert_graphs_ran(llm, True)
        with pytest.raises(Exception, match=r"o_proj, .* Add them to --lora-target-modules"):
            llm.llm_engine.add_lora(write(tmp_path / "c", pair()))
    assert counters["stats"]["unique_graphs"] == before + 1
    assert "specialize_lora" not in log()
    assert_each_matches(partial(merged, base), DTYPE, outputs, adapters)


@covers("Qwen2.5-VL", "LoRA", on="cpu a2")
def test_the_language_model_of_a_vision_model_takes_adapters(qwen_vl, tmp_path):
    base = AutoModelForImageTextToText.from_pretrained(qwen_vl, dtype=torch.float32)
    base.requires_grad_(False)
    adapter = make_adapter(tmp_path / "text", base, 16, ATTENTION + TABLES)
    adapter.merged_into(base).save_pretrained(shutil.copytree(qwen_vl, tmp_path / "merged"))
    prompts = [{"prompt": f"Look at {PICTURE}What?", "multi_modal_data": {"image": [CAT]}}] * 2
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    with engine(qwen_vl, **SMALL, **options, enable_lora_embedding_modules=True) as llm:
        requests = [adapter.request, None]
        outputs = llm.generate(prompts, greedy(9, logprobs=5), lora_request=requests)
        assert_graphs_ran(llm, False, True)
        with pytest.raises(Exception, match=r"visual.blocks.0.attn.qkv and 1 more, which"):
            llm.llm_engine.add_lora(make_adapter(tmp_path / "tower", base, 8, ["qkv"]).request)
    assert_sees_as_transformers(str(tmp_path / "merged"), DTYPE, prompts[:1], outputs[:1])
    assert_sees_as_transformers(qwen_vl, DTYPE, prompts[1:], outputs[1:])


@covers("Qwen3 embeddings", "LoRA", on="cpu a2")
def test_a_pooling_model_takes_adapters(tiny, tmp_path):
    base, prompts = base_model(tiny("qwen3")), random_prompts([9, 5, 3])
    adapter = make_adapter(tmp_path / "a", base.model, 16)  # its names lack the prefix "model."
    options = {"runner": "pooling", "compilation_config": {"cudagraph_capture_sizes": [32]}}
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    options |= {"tokenizer": str(tmp_path / "tokenizer"), "skip_tokenizer_init": False}
    with engine(tiny("qwen3"), **SMALL | options) as llm:
        requests = [adapter.request, None, missing(tmp_path / "b")]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        with pytest.raises(Exception, match="No adapter found"):
            llm.embed(inputs, lora_request=requests)
        outputs = llm.encode(inputs[:2], pooling_task="embed", lora_request=requests[:2])
        assert_graphs_ran(llm, False, True)
    for output, model in zip(outputs, (adapter.merged_into(base.model), base.model), strict=True):
        last = model(torch.tensor([output.prompt_token_ids])).last_hidden_state[0, -1]
        tolerance = {} if DTYPE == "float32" else {"atol": 0.02, "rtol": 0}
        torch.testing.assert_close(output.outputs.data, last / last.norm(), **tolerance)


@pytest.mark.long
def test_a_server_loads_and_unloads_adapters(tiny, tmp_path):
    base, (prompt,) = base_model(tiny("qwen3")), random_prompts([9])
    first, second = (make_adapter(tmp_path / name, base, 16) for name in ("first", "second"))
    command = [Path(sys.executable).with_name("vllm"), "serve", tiny("qwen3"), "--enable-lora"]
    command += ["--lora-modules", f"first={first.request.path}", "--served-model-name", "base"]
    command += ["--skip-tokenizer-init", "--max-num-seqs", 2, "--dtype", "float32"]
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(command, variables) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, timeout=120)

        def post(route, name, folder=""):
            client.post(route, cast_to=str, body={"lora_name": name, "lora_path": str(folder)})

        def assert_serves(name, adapter):
            options = {"max_tokens": 8, "temperature": 0, "extra_body": {"return_token_ids": True}}
            tokens = (
                client.completions.create(model=name, prompt=prompt, **options).choices[0].token_ids
            )
            logits = logits_of(merged(base, adapter, torch.float32), prompt + tokens)
            assert tokens and tokens == logits[len(prompt) - 1 : -1].argmax(1).tolist()

        with pytest.raises(openai.NotFoundError, match="No adapter found"):
            post("/load_lora_adapter", "bad", tmp_path / "nowhere")
        with pytest.raises(openai.APIStatusError, match="pickled"):
            post("/load_lora_adapter", "bad", pickled(tmp_path / "pickled").path)
        post("/load_lora_adapter", "second", second.request.path)
        for name, adapter in ("first", first), ("base", None), ("second", second):
            assert_serves(name, adapter)
        shutil.rmtree(first.request.path)  # which has lost the only slot, and is read again
        with pytest.raises(openai.BadRequestError, match="No adapter found"):
            assert_serves("first", first)
        post("/unload_lora_adapter", "first")
        assert [model.id for model in client.models.list()] == ["base", "second"]
        assert_serves("second", second)


@pytest.mark.parametrize(
    "options",
    [
        {"enable_tower_connector_lora": True},
        {"enable_moe_shared_loras": True},
        {"max_lora_cls_labels": 3},
        {"lora_dtype": "float16"},
    ],
    ids=str,
)
def test_an_option_is_refused_by_name(tiny, options):
    with pytest.raises(LaunchError, match="--" + next(iter(options)).replace("_", "-")):
        configure(tiny("qwen3"), enable_lora=True, **options)


def test_options_for_gpus_are_said_to_have_no_effect(tiny, log):
    options = {"fully_sharded_loras": True, "specialize_active_lora": True}
    options["lora_split_k_reduction"] = "kernel"
    configure(tiny("qwen3"), enable_lora=True, **options)
    assert all(f"--{name.replace('_', '-')} has no effect" in log() for name in options)


def test_vllm_has_no_other_option():
    known = """max_loras max_cpu_loras max_lora_rank max_expert_lora_rank target_modules
        enable_embedding_modules default_mm_loras enable_mixed_moe_lora_format
        enable_tower_connector_lora enable_moe_shared_loras max_lora_cls_labels lora_dtype
        fully_sharded_loras specialize_active_lora split_k_reduction"""
    assert {field.name for field in dataclasses.fields(LoRAConfig)} == {*known.split()}
