"""Mamba-2 and gated delta net (GDN) layers. Importing this module registers them with vLLM."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    ChunkGatedDeltaRule,
    QwenGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.layers.attention import CannMambaMetadata
from vllm_cann.ops import MambaMetadata
from vllm_cann.ops.mamba import MambaHeads


class _ConvWeightMethod(UnquantizedLinearMethod):
    """The method of the linear layer in which vLLM stores convolution weights. It packs nothing."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        pass


class Mixer:
    """The base of both layers: a causal convolution and then a recurrence, each with a state."""

    prefix: str
    conv1d: Any
    kv_cache: Any  # a `KVCache` with the parts "conv" and "ssm"
    tp_size: int
    num_spec: int
    taps: Tensor
    register_buffer: Any

    def get_cache_checkpoint_alignment(self) -> None:
        """None: a state is saved only at a step's end, so prompts must be chunked at blocks."""

    def _adapt(self, unsupported: dict[str, bool], *vectors: Tensor) -> None:
        if names := [name for name, is_used in unsupported.items() if is_used]:
            raise LaunchError(
                f"This model's layer {self.prefix} uses {' and '.join(names)}, which is not "
                "supported. Serve another model."
            )
        self.num_spec = 0  # each draft token has its own block, so the history need not be longer
        self.conv1d.quant_method = _ConvWeightMethod()
        for weight in (*self.conv1d.parameters(), *vectors):
            weight.data = weight.data.float()
        taps = current_backend().mamba.pack_taps(torch.zeros_like(self.conv1d.weight.data[:, 0]))
        self.register_buffer("taps", taps, persistent=False)

    def derive_weights(self) -> None:
        self.taps.copy_(self.conv1d.weight.data[:, 0])

    def _per_rank(self, *sizes: int) -> list[int]:
        """Each size divided among the TP ranks."""
        return [size // self.tp_size for size in sizes]

    def _recur(self, x: Tensor, steps: Tensor, batch: MambaMetadata) -> Tensor:
        raise NotImplementedError

    def _run_mixer(self, x: Tensor, steps: Tensor, width: int) -> Tensor:
        """Run the convolution and the recurrence, giving [tokens, width].

        In a piecewise graph this is a graph break, like attention.
        """
        contexts: Any = get_forward_context().attn_metadata
        metadata: CannMambaMetadata = contexts[self.prefix]
        ops = current_backend()
        batch = metadata.batch
        if metadata.has_graph_break:
            ops.graph_break(self._run_mixer_into, x, steps, out := x.new_empty(len(x), width))
            return out
        x = ops.mamba.convolve(x, self.taps, self.conv1d.bias, self.kv_cache.parts["conv"], batch)
        return self._recur(x, steps, batch).flatten(1)

    def _run_mixer_into(self, x: Tensor, steps: Tensor, out: Tensor) -> None:
        out.copy_(self._run_mixer(x, steps, out.shape[1]))


@MambaMixer2.register_oot
class CannMambaMixer2(Mixer, MambaMixer2):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        del self.conv_weights  # a view of the weights before their conversion to float32
        is_other = self.activation not in ("silu", "swish")
        self._adapt({f"the activation {self.activation}": is_other}, self.D, self.dt_bias)

    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        projected = self.in_proj(hidden_states)[0]
        if mup_vector is not None:
            projected = projected * mup_vector
        widths = self._per_rank(self.intermediate_size, self.conv_dim, self.num_heads)
        gate, x, steps = projected.split(widths, 1)
        x = self._run_mixer(x, steps, widths[0])
        if self.use_rms_norm:
            x = self._normed(x, gate)
        else:  # one operator, so the result is rounded only once
            x = current_backend().swiglu(torch.cat([gate, x], 1))
        out: Tensor = self.out_proj(x)[0]
        return out

    def _normed(self, x: Tensor, gate: Tensor) -> Tensor:
        norm = self.norm
        operands = [x, gate, self.norm.weight.data]
        if spans_ranks := norm.n_groups % self.tp_size:
            operands = [tensor_model_parallel_all_gather(v) for v in operands]
        x, gate, weight = (v.unflatten(-1, (-1, norm.group_size)) for v in operands)
        x = current_backend().mamba.gated_norm(x, gate, weight, norm.variance_epsilon, True)
        return x.flatten(1).chunk(self.tp_size, 1)[norm.tp_rank] if spans_ranks else x.flatten(1)

    def _recur(self, x: Tensor, steps: Tensor, batch: MambaMetadata) -> Tensor:
        value, *shared = x.split(
            self._per_rank(self.intermediate_size, *[self.groups_ssm_state_size] * 2), 1
        )
        key, query = (v.unflatten(1, (-1, self.ssm_state_size)) for v in shared)
        value = value.unflatten(1, (-1, self.head_dim))
        heads = MambaHeads(query, key, value, steps, self.dt_bias, self.A)
        return current_backend().mamba.scan(heads, self.D, self.kv_cache.parts["ssm"], batch)


@QwenGatedDeltaNetAttention.register_oot
class CannGatedDeltaNet(Mixer, QwenGatedDeltaNetAttention):
    rates: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        unsupported = {
            f"the activation {self.activation}": self.activation not in ("silu", "swish"),
            f"a {self.norm.activation} output gate": self.norm.activation != "silu",
            "linear_allow_neg_eigval": self.beta_scale != 1,
        }
        self._adapt(unsupported, self.A_log, self.dt_bias)
        self.register_buffer("rates", torch.zeros_like(self.A_log.data), persistent=False)
        # Qwen3-Next groups the outputs of its projections by key head.
        self._groups = self.num_k_heads // self.tp_size if self.gqa_interleaved_layout else 1

    def derive_weights(self) -> None:
        super().derive_weights()
        self.rates.copy_(-self.A_log.data.exp())

    def forward(self, hidden_states: Tensor) -> Tensor:
        ops = current_backend().mamba
        x = self.in_proj_qkvz(hidden_states)[0]
        steps = self.in_proj_ba(hidden_states)[0]
        if self._groups > 1:
            widths = self._per_rank(self.key_dim, self.key_dim, self.value_dim, self.value_dim)
            *parts, gate = ops.split(x, widths, self._groups)
            x = torch.cat(parts, 1)
        else:
            x, gate = ops.split(x, self._per_rank(self.conv_dim, self.value_dim))
        shape = len(x), -1, self.head_v_dim
        x = self._run_mixer(x, steps, *self._per_rank(self.value_dim)).view(shape)
        gate = gate.view(shape)
        x = ops.gated_norm(x, gate, self.norm.weight, self.norm.eps, False)
        out: Tensor = self.out_proj(x.flatten(1))[0]
        return out

    def _recur(self, x: Tensor, steps: Tensor, batch: MambaMetadata) -> Tensor:
        ops = current_backend().mamba
        *shared, value = ops.split(x, self._per_rank(self.key_dim, self.key_dim, self.value_dim))
        query, key = (v.unflatten(1, (-1, self.head_k_dim)) for v in shared)
        value = value.unflatten(1, (-1, self.head_v_dim))
        gains, steps = ops.split(steps, [value.shape[1]] * 2, self._groups)
        heads = MambaHeads(query, key, value, steps, self.dt_bias, self.rates)
        return ops.delta_rule(heads, gains, self.kv_cache.parts["ssm"], batch)


@ChunkGatedDeltaRule.register_oot
class _NoChunkKernel(ChunkGatedDeltaRule):
    """A replacement that is never called. vLLM's constructor would log that Triton is in use."""

    def __init__(self) -> None:
        CustomOp.__init__(self)
        self.gdn_prefill_backend: Any = None


@contextmanager
def refusing_unsupported_mamba(architecture: str) -> Iterator[None]:
    """Refuse an unsupported state-space layer as the model is built, before weights are read."""

    def check(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
        if isinstance(layer, MambaBase) and not isinstance(layer, Mixer):
            raise LaunchError(
                f"{architecture} needs the state-space layer {type(layer).__name__}, which is not "
                "supported. Serve a model with Mamba-2 or Qwen's gated delta net."
            )

    with register_module_module_registration_hook(check):
        yield
