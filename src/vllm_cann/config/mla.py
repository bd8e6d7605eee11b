"""Refuses the MLA models that the device cannot serve, from their configuration."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_cann.config.naming import architecture_of
from vllm_cann.hardware import Chip
from vllm_cann.hardware.mla import SIZE_KEYS, MLAShape


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    model = config.model_config
    block_size = config.cache_config.block_size
    text = model.hf_text_config
    name = architecture_of(model)
    if not model.is_deepseek_mla:
        return
    is_sparse = hasattr(text, "index_topk")  # `sparse.py` checks the rest of these models
    if not getattr(text, "rope_interleave", True) and not model.using_transformers_backend():
        yield f"vLLM's {name} would ignore rope_interleave: false. Serve another checkpoint."
    if not model.use_mla:
        return
    if model.using_transformers_backend() and not is_sparse:
        yield (
            f"With the Transformers back end, {name} would use vLLM's MLA, which needs CUDA. "
            "Remove --model-impl, or set VLLM_MLA_DISABLE=1 for ordinary attention."
        )
        return
    heads = model.get_num_attention_heads(config.parallel_config)
    shape = MLAShape(heads, *(getattr(text, key, None) or 0 for key in SIZE_KEYS))
    if not is_sparse and (problem := shape.problem_on(chip)):
        yield (
            f"{name} cannot run here: {problem}. Serve another model, or set VLLM_MLA_DISABLE=1 to "
            "use ordinary attention, which needs a much larger KV cache."
        )
    elif chip is not None and block_size not in chip.block_sizes:
        yield (
            f"--block-size {block_size} does not fit MLA on the {chip}. Remove it, or use "
            f"{' or '.join(map(str, chip.block_sizes))}."
        )
