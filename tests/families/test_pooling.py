"""Embeddings, classes and scores, from encoders and from decoders."""

from functools import cache, partial

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from vllm import PoolingParams
from vllm.config import CUDAGraphMode

from tests.engines import (
    TINY,
    assert_replayed,
    engine,
    random_prompts,
    randomize,
    runner_of,
    tiny_config,
)
from tests.families.cases import DTYPE, covers
from tests.families.vision_models import byte_tokenizer
from tests.hub import EMBEDDER, RERANKER
from vllm_cann import LaunchError

TEXTS = ["Paris is the capital of France.", "Hi", "Bread needs flour, water and time. " * 12]
POOLING = {"runner": "pooling", "dtype": DTYPE, "max_num_seqs": 4, "skip_tokenizer_init": False}
POOLING["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": [16, 32]}


@cache
def _transformers(kind, model, dtype):
    return kind.from_pretrained(model, dtype=dtype, attn_implementation="eager")


@torch.no_grad()
def assert_near(results, kind, model, inputs, read):
    """Within the error that transformers makes in the type, as for log-probabilities."""

    def judged(dtype):
        run = _transformers(kind, model, dtype)
        outputs = (
            run(**{name: torch.tensor([ids]) for name, ids in one.items()}) for one in inputs
        )
        return torch.cat([read(output).float().flatten() for output in outputs])

    exact, ours = judged(torch.float32), torch.cat([torch.as_tensor(r).flatten() for r in results])
    error, allowed = (ours - exact).abs(), (judged(getattr(torch, DTYPE)) - exact).abs()
    if len(error) > 100:  # the mean of a few says no more than their maximum
        assert error.mean() <= 1.25 * allowed.mean() + 2e-5
    assert error.max() <= 2 * allowed.max() + 3e-4


def unit(vectors):
    return torch.nn.functional.normalize(vectors.float(), dim=-1)


def as_ids(prompts):
    return [{"input_ids": ids} for ids in prompts]


def as_prompts(prompts):
    return [{"prompt_token_ids": ids} for ids in prompts]


def saved(kind, config, folder):
    torch.manual_seed(0)
    byte_tokenizer().save_pretrained(folder)  # vLLM's scoring routes want one
    randomize(kind.from_config(config)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return saved(AutoModelForCausalLM, tiny_config(*TINY["qwen3"]), folder)


@covers("MiniLM (BERT) embeddings", "eager", "graphs", on="cpu a2 a3 310p", quick="cpu")
def test_minilm_embeds_as_transformers():
    with engine(EMBEDDER, **POOLING) as llm:
        outputs = llm.embed(TEXTS, use_tqdm=False) + llm.embed(TEXTS[:2], use_tqdm=False)
        outputs += llm.embed(TEXTS[1:2], use_tqdm=False)
        assert_replayed(llm, CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE)
    inputs = as_ids(output.prompt_token_ids for output in outputs)
    vectors = [output.outputs.embedding for output in outputs]
    assert_near(vectors, AutoModel, EMBEDDER, inputs, lambda o: unit(o.last_hidden_state.mean(1)))


@covers("MiniLM (BERT) reranking", "eager", "graphs")
def test_minilm_reranks_as_transformers():
    questions = ["Which city is the capital of France?", "What goes into bread?", "Hello", "Hi"]
    pairs = [(question, text) for question in questions for text in TEXTS]
    with engine(RERANKER, **POOLING) as llm:
        outputs = llm.score(*map(list, zip(*pairs, strict=True)), use_tqdm=False)
        outputs += llm.score(*pairs[0], use_tqdm=False)
        assert_replayed(llm, CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE)
        llm.sleep(0)
        for call in partial(llm.score, *pairs[0]), partial(llm.classify, "Hi"):
            with pytest.raises(ValueError, match="The engine is asleep"):
                call(use_tqdm=False)
    tokenizer, scores = AutoTokenizer.from_pretrained(RERANKER), [o.outputs.score for o in outputs]
    inputs = [tokenizer(*pair) for pair in (*pairs, pairs[0])]  # with the types of tokens
    assert_near(scores, AutoModelForSequenceClassification, RERANKER, inputs, lambda o: o.logits)
    assert max(scores[:3]) == scores[0] and max(scores[3:6]) == scores[5]


@covers("Qwen3 embeddings", "graphs", "chunks", "prefix cache", quick="cpu a2")
def test_chunks_and_prefix_hits_embed_as_one_shot(qwen):
    long, *short = random_prompts([200, 1, 45])
    prompts = [long, *short, long[:150] + short[1]]
    with engine(qwen, **POOLING, max_num_batched_tokens=32) as llm:
        steps, pool = [], runner_of(llm).pool
        runner_of(llm).pool = lambda: steps.append(pool()) or steps[-1]
        outputs = llm.embed(as_prompts(prompts[:3]), use_tqdm=False)
        outputs += llm.embed(as_prompts(prompts[3:]), use_tqdm=False)
        assert outputs[-1].num_cached_tokens >= 128
        assert [step.get_output().pooler_output for step in steps[:6]] == [[None]] * 6
        assert_replayed(llm, CUDAGraphMode.PIECEWISE)
    vectors, last = (
        [o.outputs.embedding for o in outputs],
        lambda o: unit(o.last_hidden_state[0, -1]),
    )
    assert_near(vectors, AutoModel, qwen, as_ids(prompts), last)


@covers("Qwen3 embeddings", "eager", "chunks")
def test_every_token_is_embedded_across_chunks(qwen):
    prompts, options = random_prompts([70, 3, 41]), {"pooler_config": {"task": "token_embed"}}
    options |= {"max_num_batched_tokens": 32, "enforce_eager": True, "async_scheduling": True}
    with engine(qwen, **POOLING | options) as llm:
        outputs = llm.encode(as_prompts(prompts), pooling_task="token_embed", use_tqdm=False)
    vectors = [output.outputs.data for output in outputs]
    assert_near(vectors, AutoModel, qwen, as_ids(prompts), lambda o: unit(o.last_hidden_state))


@covers("Qwen3 classification", "graphs", "chunks")
def test_a_decoder_classifies_as_transformers(tmp_path):
    config = tiny_config("qwen3", TINY["qwen3"][1] | {"num_labels": 30})
    model, prompts = (
        saved(AutoModelForSequenceClassification, config, tmp_path),
        random_prompts([70, 3, 41, 9]),
    )
    with engine(model, **POOLING, max_num_batched_tokens=32) as llm:
        raw = PoolingParams(use_activation=False)
        outputs = llm.classify(as_prompts(prompts), pooling_params=raw, use_tqdm=False)
        assert_replayed(llm, CUDAGraphMode.PIECEWISE)
    logits = [output.outputs.probs for output in outputs]
    assert_near(
        logits, AutoModelForSequenceClassification, model, as_ids(prompts), lambda o: o.logits
    )


@covers("Qwen3 reranking", "graphs", "chunks", "prefix cache")
def test_a_decoder_reranks_by_its_logits_for_yes_and_no(qwen):
    """As Qwen3-Reranker, whose head vLLM makes from two rows of the vocabulary."""
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    overrides |= {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}
    question, texts = "Which of these tell of cats? " * 5, [f"{n} cats" * n for n in range(1, 9)]
    with engine(qwen, **POOLING, hf_overrides=overrides, max_num_batched_tokens=32) as llm:
        raw = PoolingParams(use_activation=False)
        outputs = llm.score(question, texts, pooling_params=raw, use_tqdm=False)
        no, yes = llm.get_tokenizer().convert_tokens_to_ids(["n", "y"])
        assert outputs[-1].num_cached_tokens >= 128
        assert_replayed(llm, CUDAGraphMode.PIECEWISE)
    scores, inputs = [o.outputs.score for o in outputs], as_ids(o.prompt_token_ids for o in outputs)
    margin = lambda o: o.logits[0, -1, yes] - o.logits[0, -1, no]  # noqa: E731
    assert_near(scores, AutoModelForCausalLM, qwen, inputs, margin)


@covers("SPLADE embeddings", "graphs", on="cpu a2")
def test_a_sparse_pooler_is_tried_at_start_and_matches(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 2}
    model = saved(
        AutoModelForMaskedLM,
        tiny_config("bert", sizes | {"num_hidden_layers": 1, "tie_word_embeddings": False}),
        tmp_path,
    )
    prompts, called = random_prompts([9, 30]), set()
    overrides = {"architectures": ["BertSpladeSparseEmbeddingModel"]}
    with (
        register_module_forward_pre_hook(lambda layer, _: called.add(type(layer).__name__)),
        engine(model, **POOLING, hf_overrides=overrides) as llm,
    ):
        assert "SPLADESparsePooler" in called
        outputs = llm.embed(as_prompts(prompts), use_tqdm=False)
    vectors, weights = (
        [o.outputs.embedding for o in outputs],
        lambda o: o.logits.relu().log1p().amax(1),
    )
    assert_near(vectors, AutoModelForMaskedLM, model, as_ids(prompts), weights)


@pytest.fixture
def modernbert(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "local_attention": 16, "pad_token_id": 0}
    return saved(AutoModel, tiny_config("modernbert", sizes), tmp_path)


@covers("ModernBERT embeddings", "eager", on="cpu a2")
def test_an_encoder_s_window_reaches_both_ways(modernbert):
    prompts, options = random_prompts([9, 10, 60]), {"pooler_config": {"task": "token_embed"}}
    with engine(modernbert, **POOLING, **options, enforce_eager=True) as llm:
        outputs = llm.encode(as_prompts(prompts), pooling_task="token_embed", use_tqdm=False)
    vectors = [output.outputs.data for output in outputs]
    assert_near(
        vectors, AutoModel, modernbert, as_ids(prompts), lambda o: unit(o.last_hidden_state)
    )


@covers("ModernBERT embeddings", on="310p", refused=True)
def test_the_310p_refuses_an_encoder_s_window(modernbert):
    with pytest.raises(LaunchError, match="sliding window"), engine(modernbert, **POOLING):
        pass
