"""The checks of `vllm-cann selftest`. Run as its child process, this reports in lines of JSON."""

import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from vllm_cann.config import Settings
from vllm_cann.device import open_backend
from vllm_cann.errors import LaunchError
from vllm_cann.ops import UnsupportedError
from vllm_cann.ops.conformance import CASES
from vllm_cann.ops.conformance.trial import require


def checks(settings: Settings, model: str) -> Iterator[tuple[str, Callable[[], object]]]:
    chip = settings.chip
    layouts = [False, True] if chip and not chip.features.nz_weights_only else [False]
    for in_nz in layouts:
        backend = open_backend(settings, nz_mode=2 if in_nz else 0)
        for dtype in chip.dtypes if chip else ("bfloat16", "float16", "float32"):
            for name, case in CASES.items():
                if not in_nz or name.startswith(("linear", "packing", "graph", "w8a8")):
                    check = partial(case, backend, getattr(torch, dtype))
                    yield f"{name} {dtype}{' NZ' * in_nz}", check
    yield "generation, eager", partial(generation, model, eager=True)
    yield "generation, with graphs", partial(generation, model, eager=False)


def generation(model: str, eager: bool) -> None:
    """Compares generation with transformers on the host, through chunked prefill, a prefix cache
    hit and decoding."""
    from transformers import AutoModelForCausalLM
    from vllm import LLM, SamplingParams
    from vllm.inputs import TokensPrompt

    with tempfile.TemporaryDirectory() as folder:
        model = model or _save_tiny_model(folder)
        llm = LLM(
            model,
            enforce_eager=eager,
            skip_tokenizer_init=True,
            max_model_len=256,
            max_num_seqs=4,
            max_num_batched_tokens=96,
            num_gpu_blocks_override=80,
        )
        ids = torch.randint(100, (200,), generator=torch.Generator().manual_seed(0)).tolist()
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
        outputs = []
        for prompts in [ids[:150]], [ids[:140], ids[150:], ids[:1]]:
            batch = [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts]
            outputs += llm.generate(batch, params, use_tqdm=False)
        dtypes = torch.float32, llm.model_config.dtype
        llm.llm_engine.engine_core.shutdown()
        references = [AutoModelForCausalLM.from_pretrained(model, dtype=dtype) for dtype in dtypes]
        error, reference_error = _largest_errors(outputs, *references)
    require(outputs[1].num_cached_tokens, "the shared prefix was not found in the prefix cache")
    require(
        error <= 3 * reference_error + 1e-3,
        f"a log-probability is off by {error:.3f} from transformers in float32, while "
        f"transformers in the model's dtype is off by only {reference_error:.3f}",
    )


@torch.no_grad()
def _largest_errors(
    outputs: list[Any], exact_model: Any, low_precision_model: Any
) -> tuple[float, float]:
    ours: list[float] = []
    exact: list[float] = []
    low_precision: list[float] = []
    for output in outputs:
        tokens = output.outputs[0].token_ids
        reports = output.outputs[0].logprobs
        ours += [report[token].logprob for token, report in zip(tokens, reports, strict=True)]
        ids = torch.tensor([[*output.prompt_token_ids, *tokens[:-1]]])
        for values, reference in (exact, exact_model), (low_precision, low_precision_model):
            logprobs = reference(ids).logits[0, -len(tokens) :].float().log_softmax(1)
            values += logprobs[range(len(tokens)), list(tokens)].tolist()
    error, reference_error = (
        (torch.tensor([ours, low_precision]) - torch.tensor(exact)).abs().amax(1).tolist()
    )
    return error, reference_error


def _save_tiny_model(folder: str) -> str:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes: dict[str, Any] = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    # Weights this large make a wrong mask or rope change the result.
    Qwen3ForCausalLM(Qwen3Config(initializer_range=0.1, **sizes)).bfloat16().save_pretrained(folder)
    return folder


def _config_error(model: str) -> Exception | None:
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(model)
    except (OSError, ValueError) as error:
        return error
    return None


def _device_info(settings: Settings) -> dict[str, Any]:
    facts = {"backend": str(open_backend(settings))}
    if settings.chip:
        from torch_npu import npu

        facts |= {"soc": npu.get_device_name(), "cann": npu.utils.get_cann_version()}
    return facts


def main(pipe: str, first: str, model: str) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    with os.fdopen(int(pipe), "w", buffering=1) as messages:

        def send(**message: object) -> None:
            print(json.dumps(message), file=messages)

        try:
            settings = Settings.from_environment()
            send(**_device_info(settings))
        except LaunchError as error:
            sys.exit(str(error))
        if model and (problem := _config_error(model)):
            send(refused=f"--model {model} cannot be read: {problem}")
        for name, check in list(checks(settings, model))[int(first) :]:
            send(running=name)
            try:
                check()
                send(name=name, status="passed")
            except UnsupportedError as reason:
                send(name=name, status="unsupported", detail=str(reason))
            except Exception:
                send(name=name, status="failed", detail=traceback.format_exc())
        send(finished=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
