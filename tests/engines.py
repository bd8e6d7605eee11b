"""Tiny models, engines that serve them, and transformers as the judge."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams
from vllm.distributed import destroy_model_parallel
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from benchmarks.ranks import in_a_fork
from tests.garbage import collecting_only_what_is_large
from tests.hub import REAL_MODELS, SMOLLM, downloaded
from tests.tolerance import (
    Errors,
    RouterScores,
    WideProducts,
    assert_within_rounding,
    router_margins,
)

ON_CPU = current_platform.device_type == "cpu"
VOCABULARY = 500  # not a multiple of 64, so vLLM pads the output head
_DECODER = {
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
}
_DRAFTERS = "EagleLlamaForCausalLM Eagle3LlamaForCausalLM DeepSeekMTPModel Glm4MoeMTPModel".split()  # noqa: SIM905
_DRAFTERS += "DFlashDraftModel", "Qwen3DSparkModel", "DFlash2DraftModel", "ExtractHiddenStatesModel"
_DRAFTERS += "DeepseekV32MTPModel", "Dots3NoteMTPModel"
_DRAFTERS += "Qwen3NextMTP", "Qwen3_5MTP", "Qwen3_5MoeMTP", "NemotronHMTPModel"
_QWEN3 = {"head_dim": 128, "intermediate_size": 208, "tie_word_embeddings": True}
_MIXED_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}

# Name: transformers' model type, and its configuration.
TINY = {
    "qwen2": ("qwen2", _DECODER),
    "qwen3": ("qwen3", _DECODER | _QWEN3),
    "qwen2-window": ("qwen2", _DECODER | _MIXED_WINDOWS | {"use_sliding_window": True}),
    "llama3": ("llama", _DECODER | {"rope_parameters": _LLAMA3_ROPE, "mlp_bias": True}),
    "llama-gelu": ("llama", _DECODER | {"hidden_act": "gelu"}),
    "mistral": ("mistral", _DECODER | {"sliding_window": 24}),
    "glm4": ("glm4", _DECODER | {"head_dim": 32, "attention_bias": True}),
    "granite": ("granite", _DECODER | {"residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "gemma": ("gemma", _DECODER | {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        _DECODER | _MIXED_WINDOWS | {"head_dim": 32, "attn_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3_text", _DECODER | _MIXED_WINDOWS | {"head_dim": 32}),
    "phi": ("phi", _DECODER | {"num_key_value_heads": 4}),
    "phi3": ("phi3", _DECODER),
    "olmo2": ("olmo2", _DECODER),
    "starcoder2": ("starcoder2", _DECODER),
    "gpt2": ("gpt2", {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "opt": ("opt", _DECODER | {"ffn_dim": 200, "word_embed_proj_dim": 128}),
    "bloom": ("bloom", {"hidden_size": 128, "n_layer": 2, "n_head": 4}),
}


def tiny_config(model_type, options):
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(model_type, **ids | options)


@torch.no_grad()
def randomize(model, deviation=0.12):
    """With weights large enough that a wrong mask, rope or bias changes the result."""
    for weight in model.parameters():
        if weight.dim() >= 2:
            weight.normal_(std=deviation)
        else:
            weight.add_(torch.randn_like(weight) * 0.2)
    return model.bfloat16()


def save_tiny(name, folder, seed=0):
    torch.manual_seed(seed)
    randomize(AutoModelForCausalLM.from_config(tiny_config(*TINY[name]))).save_pretrained(folder)
    return str(folder)


def with_other_projections(model, folder):
    """A copy that differs only in its `*_proj` weights, as after fine-tuning."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tensors = load_file(Path(model, "model.safetensors"))
    changed = {name: tensor.flip(0) for name, tensor in tensors.items() if "_proj.weight" in name}
    save_file(tensors | changed, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def import_model(model, options=()):
    """Or vLLM would inspect each architecture in a subprocess, at ten seconds apiece."""
    load_general_plugins()
    if model in REAL_MODELS:
        downloaded(model)
    with suppress(OSError, ValueError):  # some tests give a broken folder on purpose
        architectures = PreTrainedConfig.get_config_dict(model)[0].get("architectures") or []
        architectures += _DRAFTERS * ("speculative_config" in options)
        for name in {*architectures} & ModelRegistry.models.keys():
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@contextmanager
def engine(model, **options):
    import_model(model, options)
    defaults = {"max_model_len": 256, "max_num_seqs": 12, "block_size": 16 if ON_CPU else None}
    try:
        llm = LLM(model, **defaults | {"skip_tokenizer_init": model != SMOLLM} | options)
    except Exception:
        destroy_model_parallel()  # or the next engine would inherit its groups
        raise
    try:
        yield llm
    finally:
        with collecting_only_what_is_large():
            llm.llm_engine.engine_core.shutdown()


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def runner_of(llm):
    return worker_of(llm).model_runner


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def assert_replayed(llm, *modes):
    """Steps ran in each of these modes; on the cpu, with no torch call left to Python."""
    graph_manager = runner_of(llm).state.graph_manager
    assert {desc.mode for desc in graph_manager.steps} >= {*modes}
    assert not ON_CPU or not any(graph.python_calls for graph in graph_manager.graphs.values())


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def generate(llm, prompts, params):
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, params, use_tqdm=False)


def greedy(tokens, **options):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)


def failure_of(llm, prompt, params=None):
    """The cause that a failed request names."""
    (output,) = generate(llm, [prompt], params or greedy(4))
    (completion,) = output.outputs
    assert completion.finish_reason == "error" and not completion.token_ids
    return completion.stop_reason


def tokens_of(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


@cache
def _transformers(model, dtype):
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")


@torch.no_grad()
def true_logits(model, tokens, dtype=torch.float32):
    """Row p predicts token p + 1."""
    return _transformers(model, dtype)(torch.tensor([tokens]), use_cache=False).logits[0].float()


def logprob_errors(outputs, exact_logits, rounded_logits):
    """How far the engine's log-probabilities, and a second judge's, are from the exact judge's."""
    ours, exact, rounded = [], [], []
    exact_routers, rounded_routers = [], []
    rows, start = [], 0  # the token that gave each value, counted through all the sequences
    for output in outputs:
        (completion,), prompt = output.outputs, output.prompt_token_ids
        tokens = [*prompt, *completion.token_ids]
        reports = [*(output.prompt_logprobs or [None] * len(prompt)), *completion.logprobs][1:]
        places = [(at, token) for at, report in enumerate(reports) for token in report or ()]
        ours += [reports[at][token].logprob for at, token in places]
        rows += [start + at for at, _ in places]
        start += len(tokens)
        for values, routers, judge in (
            (exact, exact_routers, exact_logits),
            (rounded, rounded_routers, rounded_logits),
        ):
            with WideProducts(), RouterScores() as scores:
                logits = judge(tokens)
            routers.append(scores)
            values += logits.double().log_softmax(-1)[tuple(torch.tensor(places).T)].tolist()
    errors = [(torch.tensor(values) - torch.tensor(exact)).abs() for values in (ours, rounded)]
    margins = router_margins(exact_routers, rounded_routers)
    if margins is None:
        margins = torch.full([start], torch.inf)
    return Errors(*errors, margins[rows], margins)


def assert_matches_transformers(model, dtype, outputs):
    assert_as_near_as(partial(true_logits, model), dtype, outputs)


def assert_as_near_as(exact, dtype, outputs):
    """Every reported log-probability is as near float32 transformers as the dtype allows.

    What it allows is measured: it is the error that transformers itself makes in that dtype.
    """
    rounded = partial(exact, dtype=getattr(torch, dtype))
    assert_within_rounding(partial(logprob_errors, outputs, exact, rounded))


def configure(model, **options):
    import_model(model, options)
    return EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config()


def config_only(folder, model_type, **options):
    config = tiny_config(model_type, TINY["qwen2"][1] | options)
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    config.save_pretrained(folder)
    return str(folder)


def refusal_of(model, *flags, afresh=False):
    """The lines that `vllm serve` prints as it fails. Unless afresh, vLLM is imported already."""
    words = ["serve", str(model), "--host", "127.0.0.1", *flags]
    if afresh:
        command = [Path(sys.executable).with_name("vllm"), *words]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        status, out, errors = result.returncode, result.stdout, result.stderr
    else:
        status, out, errors = in_a_fork(_run_the_command, words)
    assert status == 1 and "Traceback" not in out + errors
    return errors.splitlines()


def _run_the_command(words):
    from vllm.entrypoints.cli.main import main

    with TemporaryFile("w+") as out, TemporaryFile("w+") as errors:
        if (child := os.fork()) == 0:  # which ends as the interpreter would
            os.dup2(out.fileno(), 1), os.dup2(errors.fileno(), 2)
            sys.argv, status = ["vllm", *words], 0
            try:
                main()
            except BaseException:
                sys.excepthook(*sys.exc_info())
                status = 1
            sys.stdout.flush(), sys.stderr.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return status, *(file.seek(0) or file.read() for file in (out, errors))
