"""Fitting a drafter to a target that ModelSlim's QuaRot has rotated.

QuaRot multiplies the target's hidden states by an orthogonal matrix Q, and moves the final norm's
weight g into the LM head. A drafter was trained without either, so whatever passes between the two
models goes through one more linear layer.
"""

from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.packing import PackedWeights, weight_of
from vllm_cann.quantization.modelslim import ModelSlimConfig

logger = init_logger("vllm.cann")

_ROTATION = "global_rotation"  # Q
_NORM, _NORM_FILE = "rot.weight", "rot.safetensors"  # Q^T diag(g) Q
_EMBEDDING = "model.embed_tokens"
_FIX = "Download or export the checkpoint again, or remove --speculative-config."


def rotation_files(config: VllmConfig) -> dict[str, str]:
    """The file of each matrix that the launch's drafter needs. It is empty without QuaRot."""
    spec, format = config.speculative_config, config.quant_config
    if not (spec and spec.uses_target_hidden_states and isinstance(format, ModelSlimConfig)):
        return {}
    file: Any = format.metadata
    for key in ("optional", "quarot", "rotation_map", _ROTATION):
        file = file.get(key) if isinstance(file, dict) else None
    is_mtp = spec.method == "mtp"  # ModelSlim has rotated that layer too
    files = {_ROTATION: str(file)} if file and not is_mtp else {}
    if format.metadata.get("is_rot_used") and (is_mtp or file):
        files[_NORM] = _NORM_FILE
    return files


class DraftRotations(nn.Module):
    """The layers between a drafter and its target. Without QuaRot, they change nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.target_states: nn.Module = nn.Identity()
        self.input_states: nn.Module = nn.Identity()  # in each pass, whichever model made them
        self.head_input: nn.Module = nn.Identity()


class QuaRot:
    """The matrices that a launch's drafter needs. The constructor reads and checks them."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        assert config.speculative_config is not None
        self._spec = config.speculative_config
        self._size = config.model_config.get_hidden_size()
        files = rotation_files(config)
        matrices = {name: self._read(name, file) for name, file in files.items()}
        self._rotation = matrices.get(_ROTATION)
        self._norm = matrices.get(_NORM)

    def attach(self, model: Any, shares_head: bool) -> DraftRotations:
        """Build the layers, and put the one for a borrowed embedding into the draft model."""
        layers = DraftRotations()
        if (rotation := self._rotation) is None:
            if self._norm is not None:
                layers.input_states = self._linear(self._norm)
            return layers
        reads_final_state = not self._spec.uses_aux_hidden_states
        gains = self._gains(rotation) if shares_head or reads_final_state else torch.ones(1)
        layers.target_states = undo = self._linear(rotation)
        if reads_final_state:
            layers.target_states = self._linear(gains[:, None] * rotation)
        if not model.has_own_embed_tokens:
            model.set_submodule(_EMBEDDING, nn.Sequential(model.get_submodule(_EMBEDDING), undo))
        if shares_head:
            # Where a gain is nearly zero, the head's column holds only rounding errors.
            is_kept = gains.abs() > gains.abs().mean() / 100
            layers.head_input = self._linear(rotation.T * torch.where(is_kept, 1 / gains, 0))
        return layers

    def _gains(self, rotation: Tensor) -> Tensor:
        if self._norm is not None:
            return (rotation @ self._norm * rotation).sum(1)
        logger.warning(
            "QuaRot has merged the final norm into the LM head that the drafter shares, and the "
            "checkpoint has no %s to undo that. Answers stay right, but fewer drafts may be "
            "accepted.%s",
            _NORM,
            " Add the float model's lm_head.weight to the drafter's checkpoint."
            * self._spec.uses_aux_hidden_states,
        )
        return torch.ones(self._size)

    def _read(self, name: str, file: str) -> Tensor:
        if self._config.load_config.load_format == "dummy":
            return torch.eye(self._size)
        model = self._config.model_config
        place = f"{model.model}/{file:.200}"
        if (content := get_hf_file_bytes(file, model.model, model.revision)) is None:
            raise LaunchError(f"{place} is missing, and the drafter needs its {name}. {_FIX}")
        try:
            matrix = load(content).get(name)
        except SafetensorError as error:
            raise LaunchError(f"{place} cannot be read: {error}. {_FIX}") from None
        if matrix is None or matrix.shape != (self._size,) * 2 or not matrix.isfinite().all():
            raise LaunchError(
                f"{place} has no tensor {name} of {self._size} by {self._size} finite numbers. "
                f"{_FIX}"
            )
        return matrix.float()

    def _linear(self, weight: Tensor) -> nn.Module:
        dtype: Any = self._config.model_config.dtype
        with current_backend().device:
            layer = _BlockLinear(
                self._size, self._size, bias=False, params_dtype=dtype, return_bias=False
            )
        weight_of(layer).data.copy_(weight.to(dtype).contiguous())
        PackedWeights(layer)
        return layer


class _BlockLinear(ReplicatedLinear):
    """A square layer for each of the hidden states that a row holds side by side."""

    def forward(self, x: Tensor) -> Any:
        result: Any = super().forward(x.reshape(-1, self.input_size))
        return result.view(x.shape)
