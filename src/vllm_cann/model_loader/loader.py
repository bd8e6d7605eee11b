"""Loading a model whose layers are quantized."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
)
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.utils import is_pp_missing_parameter
from vllm.model_executor.utils import set_weight_attrs

from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint, TorchCheckpoint
from vllm_cann.model_loader.quant_load_tracker import WeightLoadTracker
from vllm_cann.quantization.config import CannQuantConfig, mtp_prefixes, read_offsets
from vllm_cann.quantization.fp8 import Fp8Config
from vllm_cann.quantization.linear import QuantizedLinearMethod
from vllm_cann.quantization.method import quantized_methods
from vllm_cann.quantization.modelslim import ModelSlimConfig
from vllm_cann.quantization.norm_quant import RMSNormQuant, fuse_norms_with_quant

logger = init_logger("vllm.cann")

# Maps a checkpoint tensor to the name of its module, or to "" if it belongs to another model.
ModuleOf = Callable[[str], str]


def load_model(config: VllmConfig, prefix: str = "") -> nn.Module:
    """Build the model and load its weights, whether they are floats or quantized."""
    if not isinstance(format := config.quant_config, CannQuantConfig):
        return get_model(vllm_config=config, prefix=prefix)
    if config.load_config.load_format == "dummy":
        model = get_model(vllm_config=config, prefix=prefix)
        load_kv_scales(model, format, None, partial(_module_name, model, config.model_config))
    else:
        loader = QuantizedModelLoader(config, format)
        format.survey(loader.checkpoint)
        format.tensor_names = frozenset(loader.checkpoint)
        model = loader.load_model(config, config.model_config, prefix)
    schemes = [method.scheme.name for method in quantized_methods(model).values()]
    counts = ", ".join(f"{schemes.count(name)} {name}" for name in sorted(set(schemes)))
    dtype = config.model_config.dtype
    if isinstance(format, Fp8Config):
        logger.info("The FP8 weights are served as %s.", dtype)
    elif schemes:
        logger.info("Quantized layers: %s.", counts)
    elif not format.dequantized_schemes:
        logger.warning("--quantization %s has no effect: no layer is quantized.", format.name)
    for name in sorted({scheme.name for scheme in format.dequantized_schemes}):
        logger.warning("No kernel here multiplies %s weights. They are served as %s.", name, dtype)
    fuse_norms_with_quant(model)
    return model


class QuantizedModelLoader(DefaultModelLoader):
    """The model loader for quantized models. It reads one tensor at a time."""

    def __init__(self, config: VllmConfig, format: CannQuantConfig) -> None:
        super().__init__(config.load_config)
        whole = open_checkpoint(config.load_config, config.model_config, format)
        draft_prefixes = mtp_prefixes(config.model_config.hf_text_config)
        self._format = format
        self.checkpoint = whole.only(lambda n: not n.startswith(draft_prefixes))

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        checkpoint = self.checkpoint
        module_of = partial(_module_name, model, model_config)
        del self.checkpoint  # closes the files, because vLLM keeps its loader alive
        if isinstance(self._format, ModelSlimConfig):
            self._format.adopt_names(checkpoint)
            checkpoint.require(filter(module_of, self._format.biases()))
            add_biases(model, checkpoint, module_of)
        tracker = WeightLoadTracker(model, self._format, is_first=True)
        tracker.load([checkpoint])
        tracker.stop()
        if missing := tracker.missing(is_whole=True):
            raise checkpoint.missing(missing)
        load_kv_scales(model, self._format, checkpoint, module_of)


def open_checkpoint(
    load: LoadConfig,
    config: ModelConfig,
    format: CannQuantConfig | None,
    may_be_pickled: bool = False,
) -> Checkpoint:
    patterns = format.weight_files if format else None
    try:
        folder, files, is_safetensors, _ = DefaultModelLoader(load)._prepare_weights(
            config.model, None, config.revision, may_be_pickled, patterns and list(patterns)
        )
    except (RuntimeError, FileNotFoundError) as error:
        raise LaunchError(f"{error}. Download or export the checkpoint again.") from None
    if is_safetensors:
        paths = [*map(Path, files)]
        return Checkpoint(format.check_files(Path(folder), paths) if format else paths)
    if may_be_pickled:
        return TorchCheckpoint([*map(Path, files)])
    raise LaunchError(
        f"Quantization reads safetensors files, and {config.model} has none. Convert it with "
        "transformers' save_pretrained."
    )


def _module_name(model: nn.Module, config: ModelConfig, tensor: str) -> str:
    if tensor.startswith(mtp_prefixes(config.hf_text_config)):
        return ""
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    return ((mapper.map_name(tensor) if mapper else tensor) or "").rpartition(".")[0]


def add_biases(model: nn.Module, checkpoint: Checkpoint, module_of: ModuleOf) -> None:
    """Create the biases that the checkpoint has and the model lacks, which vLLM would drop.

    Outlier suppression adds a bias to a norm, and one that cancels it to the layers after the norm.
    """
    layers: dict[str, Any] = dict(model.named_modules())
    for name in (name for name in checkpoint if name.endswith(".bias")):
        layer: Any = layers.get(module := module_of(name))
        if not module or layer is None or getattr(layer, "bias", None) is not None:
            continue
        is_quantized = isinstance(getattr(layer, "quant_method", None), QuantizedLinearMethod)
        if is_quantized or isinstance(layer, ParallelLMHead):  # these load their own bias
            continue
        if not isinstance(layer, LinearBase):
            layer = layers[module] = RMSNormQuant.in_place_of(model, module)
        if layer is None:
            raise checkpoint.error(
                name, "is a bias that this layer cannot take", "Export with symmetric smoothing."
            )
        layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)), requires_grad=False)
        if isinstance(layer, LinearBase):
            set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})


def _quantized_kv_layers(
    model: nn.Module, format: CannQuantConfig, module_of: ModuleOf
) -> Iterator[tuple[Any, list[str]]]:
    """The attention layers that can keep an 8-bit cache, and the tensors with its scales."""
    layers = dict(model.named_modules())
    for module, names in format.kv_cache_scales().items():
        if not (name := module_of(f"{module}.weight")):
            continue
        parent = layers.get(name, nn.Module())
        attention: Any = next((m for m in parent.modules() if isinstance(m, Attention)), None)
        if attention is not None and current_backend().supports_quantized_kv_cache(
            attention.impl.options
        ):
            yield attention, names


def _read_kv_scales(attention: Any, names: list[str], checkpoint: Checkpoint | None) -> Tensor:
    """This rank's KV scales and offsets for one layer, or dummy values without a checkpoint."""
    heads, size = attention.num_kv_heads, attention.head_size
    ranks = get_tp_group()
    total = attention.impl.total_kv_heads if ranks.world_size > 1 else heads
    first = ranks.rank_in_group * total // ranks.world_size  # ranks may outnumber the heads
    parameters = torch.ones(4, total * size, dtype=torch.float32, device="cpu")
    for row in (0, 2) if checkpoint else ():
        assert checkpoint is not None
        scales = checkpoint.read_numbers(names[row], total * size)
        if scales.min() <= 0:
            raise checkpoint.error(names[row], "holds scales that are not positive")
        parameters[row] = scales[:, 0]
        parameters[row + 1] = read_offsets(checkpoint, names[row + 1], scales)[:, 0]
    return parameters.view(2, 2, total, size)[:, :, first : first + heads].contiguous()


def check_kv_scales(
    model: nn.Module, config: ModelConfig, format: CannQuantConfig, update: Checkpoint
) -> None:
    """Refuse an update that changes the scales of an int8 KV cache."""
    for attention, names in _quantized_kv_layers(
        model, format, partial(_module_name, model, config)
    ):
        given = [name for name in names if name in update]
        old = attention.impl.kv_cache_scales
        if given and not _read_kv_scales(attention, names, update).equal(old):
            problem = "or its companions differ from those that the KV cache was made with"
            raise update.error(given[0], problem, "Start a new engine for them.")


def load_kv_scales(
    model: nn.Module, format: CannQuantConfig, checkpoint: Checkpoint | None, module_of: ModuleOf
) -> None:
    """Give each attention layer with an int8 KV cache its scales."""
    modules = filter(None, (module_of(f"{module}.weight") for module in format.kv_cache_scales()))
    kept_float = sum(not is_pp_missing_parameter(f"{module}.", model) for module in modules)
    for attention, names in _quantized_kv_layers(model, format, module_of):
        attention.impl.kv_cache_scales = _read_kv_scales(attention, names, checkpoint)
        kept_float -= 1
    if checkpoint and not format.keeps_float_cache:
        described = {name for names in format.kv_cache_scales().values() for name in names}
        if unused := [
            name for name in checkpoint if ".kv_cache_" in name and name not in described
        ]:
            logger.warning("%s has no effect, as %s does not list it.", unused[0], format.source)
    if format.quantizes_attention:
        logger.warning(
            "The checkpoint's scales for 8-bit attention (FAKQuant) have no effect. The KV cache "
            "holds floats, and takes twice the memory of an 8-bit one."
        )
    if kept_float:
        logger.warning(
            "The checkpoint's int8 KV cache (C8) has no effect in %d layers, whose attention reads "
            "only floats here. Their cache takes twice the memory.",
            kept_float,
        )
