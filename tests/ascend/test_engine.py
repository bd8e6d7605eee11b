"""Engines on a simulated chip: right, on the intended operators, and light on the host."""

from itertools import product

import pytest
import torch
import torch_npu
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import SamplingParams
from vllm.config import CUDAGraphMode

from tests.engines import (
    TINY,
    VOCABULARY,
    assert_matches_transformers,
    config_only,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
    save_tiny,
    tokens_of,
    worker_of,
)
from tests.test_sampler import every_kind_of_request, expected_logits
from vllm_cann import LaunchError
from vllm_cann.model_runner.sample.sampler import STEADY_STEPS

LAYERS = 2


def sample(llm):
    return generate(llm, random_prompts([70, 23, 5]), greedy(12, logprobs=5, prompt_logprobs=1))


def modes_run(llm):
    return {desc.mode for desc in runner_of(llm).state.graph_manager.steps}


@pytest.mark.parametrize(
    ("mode", "is_async"),
    [
        pytest.param(mode, is_async, marks=() if is_async else pytest.mark.long)
        for mode, is_async in product(
            ("NONE", "FULL_DECODE_ONLY", "PIECEWISE", "FULL_AND_PIECEWISE"), (True, False)
        )
    ],
)
def test_chunks_prefix_hits_and_preemption_match_transformers(tiny, chip, mode, is_async):
    model, dtype = tiny("qwen3"), chip.dtypes[0 if is_async else -1]
    first, *others = random_prompts([290, 1, 120, 14])
    sharing = [first[:200] + others[2], first[:129], first[:256]]  # the second lacks one token
    options = {"max_model_len": 320, "max_num_batched_tokens": 90, "num_gpu_blocks_override": 7}
    options |= {"compilation_config": {"cudagraph_mode": mode}, "async_scheduling": is_async}
    with engine(model, dtype=dtype, disable_log_stats=False, **options) as llm:
        outputs = generate(llm, [first], greedy(3, logprobs=5, prompt_logprobs=2))
        params = [greedy(count, logprobs=5) for count in (50, 9, 24, 22, 15, 12)]
        outputs += generate(llm, sharing + others, params)

        wanted = CUDAGraphMode[mode]
        assert modes_run(llm) == {wanted.decode_mode(), wanted.mixed_mode()}
        assert [output.num_cached_tokens for output in outputs[1:4]] == [128, 128, 128]
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions") > 0
    assert_matches_transformers(model, dtype, outputs)


REFUSED = {"gemma2": "a soft cap", "bloom": "ALiBi"}
REFUSED_BY_310P = REFUSED | dict.fromkeys(("gemma2", "gemma3", "glm4"), "rules out float16")
REFUSED_BY_310P |= dict.fromkeys(("qwen2-window", "mistral"), "window. Set --max-model-len 24")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in ("mistral", "glm4") else pytest.mark.long) for n in TINY],
)
def test_a_family_matches_transformers_or_is_refused_by_name(tiny, chip, name):
    options = {"max_num_batched_tokens": 20, "max_num_seqs": 4}
    if reason := (REFUSED_BY_310P if chip.name == "310p" else REFUSED).get(name):
        with pytest.raises(LaunchError, match=reason), engine(tiny(name), **options):
            pass
        return
    with engine(tiny(name), **options) as llm:
        outputs = sample(llm)
        assert modes_run(llm) == {CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE}
    assert_matches_transformers(tiny(name), chip.dtypes[0], outputs)


def test_a_window_that_no_request_outgrows_is_served_on_every_chip(tiny, chip):
    with engine(tiny("mistral"), max_model_len=24) as llm:
        outputs = generate(llm, random_prompts([20]), greedy(4, logprobs=3))
    assert_matches_transformers(tiny("mistral"), chip.dtypes[0], outputs)


class AttentionCalls(TorchDispatchMode):
    """The attention operators that are called in a block, by short names."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op._schema.name == "npu::npu_fused_infer_attention_score":
            self.names.append("fresh" if kwargs.get("block_table") is None else "paged")
        elif op.namespace == "atb" and "attention" in op.name():
            self.names.append(op._schema.name.removeprefix("atb::_npu_"))
        return op(*args, **kwargs)


class TestEagerSteps:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(tiny):
        with engine(tiny("qwen3"), enforce_eager=True, max_num_batched_tokens=200) as llm:
            yield llm

    @staticmethod
    def operators(simulator, llm, prompt):
        with simulator.counting() as counts:
            generate(llm, [prompt], greedy(1))
        return counts.operators

    def test_each_batch_state_gets_its_operator(self, chip, llm):
        (prompt,) = random_prompts([150], seed=1)
        fresh, paged, mixed = "flash_attention_v3", "paged_attention", "paged_attention_splitfuse"
        if chip.name != "310p":
            fresh, paged, mixed = "fresh", "paged", "paged"
        for tokens, operator in (
            (prompt, fresh),
            (prompt[:1], fresh),  # one token is a prefill too
            (prompt[:129], paged),  # cached but for its last token, which is a decode
            (prompt[:140], mixed),
        ):
            with AttentionCalls() as calls:
                generate(llm, [tokens], greedy(1))
            assert calls.names == [operator] * LAYERS

    def test_a_layer_is_fused_and_a_step_gathers_its_angles_once(self, simulator, chip, llm):
        operators = self.operators(simulator, llm, random_prompts([9], seed=2)[0])
        apart = LAYERS * (chip.name == "310p")  # layers whose rope is not fused with their norms
        assert operators["npu::npu_apply_rotary_pos_emb"] == apart
        assert operators["npu::npu_qkv_rms_norm_rope_cache"] == LAYERS - apart
        # This model's 416 columns are no multiple of 64, as the 310P's SwiGLU would need.
        assert operators["npu::npu_swiglu"] == LAYERS * (chip.name != "310p")
        assert operators["npu::npu_add_rms_norm"] == 2 * LAYERS
        assert operators["npu::npu_rms_norm"] == 2 * apart + 1
        assert operators["aten::stack"] == 1  # the angles
        assert operators["aten::index_select"] == 3  # token ids, angles, and the rows to sample

    def test_layers_share_their_masks(self, simulator, chip, llm):
        (prompt,) = random_prompts([140], seed=3)
        fresh, hit = (self.operators(simulator, llm, prompt) for _ in range(2))
        assert not fresh["npu::_npu_format_cast"] and not fresh["aten::masked_fill_"]
        assert hit["npu::_npu_format_cast"] == hit["aten::masked_fill_"] == (chip.name == "310p")


def test_memory_does_not_grow_with_the_square_of_the_context(tmp_path):
    length = 40_000
    model = config_only(tmp_path, "qwen3", head_dim=64, max_position_embeddings=length)
    options = {"load_format": "dummy", "max_num_seqs": 1, "max_num_batched_tokens": 128}
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    with engine(model, max_model_len=length, num_gpu_blocks_override=320, **options) as llm:
        generate(llm, random_prompts([2200]), greedy(2))
    assert torch.npu.max_memory_allocated() - before < 2**27 < length**2


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_weights_are_in_nz_as_asked_and_can_be_replaced_under_graphs(tiny, tmp_path, chip, mode):
    options = {"additional_config": {"weight_nz_mode": mode}, "enable_prefix_caching": False}
    with engine(tiny("qwen3"), max_num_seqs=3, max_num_batched_tokens=32, **options) as llm:
        runner, in_nz = runner_of(llm), mode == 2 or chip.name == "310p"
        model = runner.model
        matrices = [w for name, w in model.named_parameters() if name.endswith("proj.weight")]
        assert {torch_npu.get_npu_format(w) == 29 for w in matrices} == {in_nz}
        assert torch_npu.get_npu_format(model.model.embed_tokens.weight) != 29
        assert_matches_transformers(tiny("qwen3"), chip.dtypes[0], sample(llm))

        second = save_tiny("qwen3", tmp_path / "second", seed=1)
        model.load_weights(load_file(f"{second}/model.safetensors").items())
        assert_matches_transformers(second, chip.dtypes[0], sample(llm))

        worker_of(llm).save_sharded_state(str(tmp_path))
    (saved,), name = tmp_path.glob("*.safetensors"), "model.layers.1.mlp.down_proj.weight"
    written, given = load_file(saved)[name], load_file(f"{second}/model.safetensors")[name]
    assert torch.equal(written, given.to(written.dtype))


class TestSteadyDecoding:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(tiny):
        with engine(tiny("qwen3"), max_num_seqs=20, max_num_batched_tokens=64) as llm:
            yield llm

    @staticmethod
    def count_a_step(simulator, llm, requests, **options):
        core, params = llm.llm_engine, SamplingParams(max_tokens=40, ignore_eos=True, **options)
        prompt = {"prompt_token_ids": [5, 6]}
        ids = [core.add_request(str(n), prompt, params) for n in range(requests)]
        for _ in range(STEADY_STEPS + 6):
            core.step()
        with simulator.counting() as counts:
            core.step()
        core.abort_request(ids, internal=True)
        return counts

    @pytest.mark.parametrize("requests", [1, 13, 20])
    @pytest.mark.parametrize(
        "options",
        [
            {"temperature": 0},
            {"temperature": 1},
            {"temperature": 0.7, "seed": 5},
            {"temperature": 0.7, "top_p": 0.9},
            {"temperature": 0.6, "top_p": 0.95, "top_k": 20},  # Qwen3's defaults
            {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1},  # Qwen2.5's
            {"temperature": 0, "logprobs": 3},
        ],
        ids=str,
    )
    def test_a_step_makes_one_copy_one_sync_and_few_launches(
        self, simulator, chip, llm, requests, options
    ):
        counts = self.count_a_step(simulator, llm, requests, **options)
        assert (counts.copies_to_device, counts.syncs) == (1, 1)
        assert (counts.replays, counts.launches) == (2, 2)  # the token ids, and the sampler's input
        assert counts.updated_launches == (0 if chip.name == "310p" else LAYERS)

    def test_requests_that_come_and_go_cost_no_more_syncs(self, simulator, llm):
        rules = {"repetition_penalty": 1.1, "logit_bias": {3: 1}, "logprob_token_ids": [4]}
        params = [SamplingParams(max_tokens=n, ignore_eos=True, **rules) for n in range(1, 7)]
        generate(llm, [[5]], greedy(1))  # takes in any step that is still in flight
        before = runner_of(llm).state.graph_manager.steps.total()
        with simulator.counting() as counts:
            generate(llm, random_prompts([20] * 6), params)
        assert counts.syncs == runner_of(llm).state.graph_manager.steps.total() - before

    def test_the_sampler_keeps_the_graphs_that_it_used_last(self, simulator, llm, monkeypatch):
        graphs = runner_of(llm).state.sampler.graphs
        graphs.clear()
        monkeypatch.setattr(runner_of(llm).state.sampler, "max_graphs", 2)
        for requests, top_k in (2, 3), (3, 3), (2, 4), (4, 3):
            assert self.count_a_step(simulator, llm, requests, top_k=top_k).replays == 2
        assert [len(recorded.hidden) for recorded in graphs.values()] == [2, 4]

    def test_a_recorded_sampler_serves_other_requests_of_the_same_form(self, tiny, llm):
        def requests(strength):
            options = {"max_tokens": STEADY_STEPS + 8, "ignore_eos": True, "logprobs": 2}
            kinds = (
                {"top_k": 9, "top_p": strength, "repetition_penalty": 1 + strength},
                {"logit_bias": {int(20 * strength): 3}, "min_tokens": 20, "stop_token_ids": [4]},
                {"allowed_token_ids": [7, 8, int(40 * strength)], "_bad_words_token_ids": [[7, 8]]},
                {"temperature": 0, "frequency_penalty": strength},
            )
            return [SamplingParams(seed=3, **options | kind) for kind in kinds]

        def results(llm):
            runs = [generate(llm, random_prompts([6] * 4), requests(x)) for x in (0.9, 0.4)]
            return [(o.outputs[0].token_ids, o.outputs[0].logprobs) for run in runs for o in run]

        graphs = runner_of(llm).state.sampler.graphs
        before, replayed = len(graphs), results(llm)
        assert len(graphs) == before + 1
        assert list(graphs.values())[-1].metadata.requests[0].sampling_params.top_p == 0.4
        with engine(tiny("qwen3"), enforce_eager=True) as eager:
            assert results(eager) == replayed
            assert not runner_of(eager).state.sampler.graphs


def test_every_sampling_parameter_in_one_batch(tiny):
    """Judged on the chip's own logits, as 16-bit rounding would move the edges of the filters."""
    params, runs = every_kind_of_request(), []
    prompts = random_prompts([3 + 5 * n for n in range(len(params))])
    for mode in "raw_logits", "processed_logprobs":
        options = {"logprobs_mode": mode, "max_logprobs": -1, "max_num_batched_tokens": 40}
        with engine(tiny("qwen2"), max_num_seqs=16, **options) as llm:
            runs.append(generate(llm, prompts, params))
    assert tokens_of(runs[0]) == tokens_of(runs[1])

    for prompt, asked, *outputs in zip(prompts, params, *runs, strict=True):
        tokens = list(outputs[0].outputs[0].token_ids)
        assert len(tokens) == (6 if asked.min_tokens else 14)
        for step, reports in enumerate(zip(*(o.outputs[0].logprobs for o in outputs), strict=True)):
            raw, actual = (torch.tensor([r[t].logprob for t in range(VOCABULARY)]) for r in reports)
            expected = expected_logits(raw, prompt, tokens[:step], asked)
            assert actual[tokens[step]] > -torch.inf
            assert asked.temperature or expected[tokens[step]] == expected.max()
            differs = actual.isinf() != expected.isinf()
            if differs.any():  # only by which of the tokens that tie at the edge are kept
                assert (raw[differs] == raw[expected.isfinite()].min()).all()
            else:
                torch.testing.assert_close(actual, expected.log_softmax(0), atol=2e-4, rtol=1e-4)


def test_extreme_requests_do_not_fault_the_device(tiny):
    hostile = [
        {"allowed_token_ids": [7], "_bad_words_token_ids": [[7, 7]], "top_p": 0.5},
        {"_bad_words_token_ids": [[VOCABULARY], [VOCABULARY + 1, 4]]},
        {"logit_bias": {7: 1e300, 8: -1e300}, "top_k": 3, "min_p": 0.5},
        {"repetition_penalty": 1e-300, "top_p": 1e-300},
        {"repetition_penalty": 1e300, "temperature": 1e-30},
        {"logprobs": None, "logprob_token_ids": [3, 400], "prompt_logprobs": 2},
    ]
    params = [SamplingParams(**{"max_tokens": 8, "logprobs": 2} | options) for options in hostile]
    with engine(tiny("qwen2"), max_model_len=128, max_num_batched_tokens=64) as llm:
        outputs = generate(llm, [[5, 6]] * len(params), params)
        assert all(0 <= token < VOCABULARY for tokens in tokens_of(outputs) for token in tokens)
        to_the_end = generate(llm, random_prompts([127, 100]), greedy(None))
    assert [len(tokens) for tokens in tokens_of(to_the_end)] == [1, 28]
