"""No step of an engine uses the AI CPU, or copies a whole cache, state or table."""

from contextlib import contextmanager

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import engine, generate, greedy, random_prompts, runner_of
from tests.families.cases import DTYPE, runs
from tests.families.hybrid_models import save_hybrid
from tests.families.lora_adapters import PROJECTIONS, TABLES, base_model, make_adapter
from tests.families.vision_models import byte_tokenizer
from vllm_cann.model_runner.runner import ModelRunner
from vllm_cann.model_runner.sample.logits_processors import LogitBias

GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [4]}
SMALL = {"dtype": DTYPE, "max_num_seqs": 4, "max_num_batched_tokens": 64}
SMALL |= {"async_scheduling": True, "compilation_config": GRAPHS}
# On the 310P, these leave the AI cores only at sizes that a tiny model does not reach.
SLOW_AT_FULL_SIZE = "index_put", "scatter_add"


def every_parameter():
    stops = {"min_tokens": 7, "stop_token_ids": [3]}
    kinds = [
        {"temperature": 0, "logprobs": 2, "logit_bias": {10: 1}, "logprob_token_ids": [4, 5]},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.01, "temperature": 0.8, "seed": 1},
        {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
        | {"allowed_token_ids": [10, 11, 12], "_bad_words_token_ids": [[10, 12]]},
        {"structured_outputs": StructuredOutputsParams(regex="[0-9]{40}")},
    ]
    return [SamplingParams(max_tokens=7, **stops, **kind) for kind in kinds]


@contextmanager
def counted_engine(simulator, monkeypatch, model, **options):
    """An engine, and a list of the counts of its captures, since a replay counts no kernels."""
    captures, capture = [], ModelRunner.capture_graphs

    def counted_capture(runner, sizes):
        with simulator.counting() as counts:
            graphs = capture(runner, sizes)
        captures.append(counts)
        return graphs

    monkeypatch.setattr(ModelRunner, "capture_graphs", counted_capture)
    with engine(model, **SMALL | options) as llm:
        assert captures
        for counts in captures:
            assert_stays_on_the_ai_cores(counts)
        yield llm


def assert_stays_on_the_ai_cores(counts):
    assert counts.kernels
    assert not counts.ai_cpu
    assert not counts.whole_copies
    assert not [name for name in counts.kernels for slow in SLOW_AT_FULL_SIZE if slow in name]


@pytest.mark.parametrize(
    ("method", "has_lora"),
    [
        pytest.param("ngram", True, marks=runs("a2 310p", "a2")),
        pytest.param("eagle", False, marks=runs("a2 310p", rare="a2")),
        pytest.param("mtp", False, marks=runs("a2")),
    ],
)
def test_sampling_speculation_and_lora(simulator, drafted, monkeypatch, tmp_path, method, has_lora):
    target, config = drafted(method)
    byte_tokenizer().save_pretrained(tmp_path)
    options = {"speculative_config": config, "tokenizer": str(tmp_path)}
    options |= {"skip_tokenizer_init": False}
    adapters = None
    if has_lora:
        adapter = make_adapter(tmp_path / "lora", base_model(target), 8, PROJECTIONS + TABLES)
        adapters = [adapter.request, None] * 2
        options |= {"enable_lora": True, "enable_lora_embedding_modules": True}
    prompts = [{"prompt_token_ids": [10, 11] * 4}] * 4
    with counted_engine(simulator, monkeypatch, target, **options) as llm:
        with simulator.counting() as counts:
            outputs = llm.generate(prompts, every_parameter(), lora_request=adapters)
        assert [len(output.outputs[0].token_ids) for output in outputs] == [7] * 4
        assert counts.replays and counts.kernels["aten::index_add"]
        assert runner_of(llm).state.spec_decode.spec_state.progress.any()
        assert_stays_on_the_ai_cores(counts)

        def planted(self, logits, history):
            rows, tokens = self._indices
            logits[rows[:, None], tokens]  # index tensors of unequal shapes
            history.token_ids[:, :16].index_select(0, rows)  # a slice of a table

        monkeypatch.setattr(LogitBias, "__call__", planted)
        with simulator.counting() as counts:
            generate(llm, [[5]], greedy(1, logit_bias={3: 1}))
        assert counts.ai_cpu == {"aten::index": 1}
        assert counts.whole_copies == {"aten::index_select": 4 * 16 * 4}


@pytest.mark.parametrize(
    "drafts",
    [
        pytest.param(0, marks=runs("a2 310p")),
        pytest.param(2, marks=runs("a2 310p", rare="a2 310p")),
    ],
)
def test_a_hybrid_clears_and_moves_its_states(simulator, monkeypatch, tmp_path, drafts):
    model = save_hybrid("qwen3.5", tmp_path)
    options = {"max_model_len": 300, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 12}
    if drafts:
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": drafts}
    with counted_engine(simulator, monkeypatch, model, **options) as llm:
        assert runner_of(llm).state.req_states.groups[0].block_size == 256
        with simulator.counting() as counts:
            generate(llm, random_prompts([254]), greedy(5))  # it decodes into a second block
    assert counts.replays
    assert_stays_on_the_ai_cores(counts)
