"""vLLM's DFlash and DSpark drafters, without the CUDA kernels that fill their KV cache."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM
from vllm.model_executor.models.utils import AutoWeightsLoader, process_eagle_weight

from vllm_cann.device import current_backend

# For training, for adaptive verification, and a placeholder that vLLM's loaders drop too.
_UNUSED = "t2d", "confidence_head.", "mask_embedding"


class DFlashForCausalLM(DFlashQwen3ForCausalLM):
    """A drafter that chooses each draft token of a block by itself."""

    model: Any
    draft_id_to_target_id: Any

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._target_vocabulary = vllm_config.model_config.get_vocab_size()
        if self.config.draft_vocab_size > self._target_vocabulary:  # padding changes no id
            self.draft_id_to_target_id = None
        inner = self.model
        # vLLM reads only its type, and no checkpoint's weights include it.
        placeholder = inner.mask_embedding.data
        del inner.mask_embedding
        inner.mask_embedding = placeholder
        for layer in inner.layers:  # vLLM's runner puts this into each step's metadata
            impl = layer.self_attn.attn.impl
            impl.options = replace(impl.options, is_causal=layer.self_attn.causal)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Unlike vLLM's, this looks for no pickled mask embedding."""
        renamed = []
        for name, weight in weights:
            process_eagle_weight(self, name)
            if name == "d2t":
                if self.draft_id_to_target_id is not None:
                    renamed.append(("draft_id_to_target_id", weight))
            elif not name.startswith(_UNUSED):
                renamed.append((name if name.startswith("lm_head.") else f"model.{name}", weight))
        return AutoWeightsLoader(self).load_weights(renamed)

    def process_weights_after_loading(self) -> None:
        """Do nothing: vLLM would copy the projections of keys and values for its kernels."""

    def write_context(self, states: Tensor, positions: Tensor) -> Tensor:
        """Give each attention layer the keys and values of the target's combined hidden states.

        Going through the layers runs a KV connector's hooks. A graph needs a result, which is
        otherwise of no use.
        """
        normed: Tensor = self.model.hidden_norm(states)
        for layer in self.model.layers:
            own = layer.self_attn
            qkv, _ = own.qkv_proj(normed)
            query, key, value = qkv.split([own.q_size, own.kv_size, own.kv_size], -1)
            key = own.k_norm(key.unflatten(1, (-1, own.head_dim))).flatten(1)
            query, key = own.rotary_emb(positions, query, key)
            own.attn(query, key, value if own.v_scale is None else value * own.v_scale)
        return normed

    def choose_drafts(self, hidden: Tensor, newest: Tensor) -> Tensor:
        """The draft tokens, [requests, k], from k rows of `hidden` for each newest token."""
        logits: Tensor = self.logits_processor(self.lm_head, hidden)
        return self._likeliest(logits).view(len(newest), -1)

    def _likeliest(self, logits: Tensor) -> Tensor:
        """The target's ids. The drafter's vocabulary may be padded, or only a part of that."""
        ids = current_backend().argmax(logits[:, : self._target_vocabulary].float())
        offsets = self.draft_id_to_target_id
        return ids if offsets is None else ids + offsets.index_select(0, ids)


class DSparkForCausalLM(DFlashForCausalLM, Qwen3DSparkForCausalLM):
    """A drafter that adds a low-rank bias from each token to the logits of the next."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.confidence_head = None

    def choose_drafts(self, hidden: Tensor, newest: Tensor) -> Tensor:
        logits = self.compute_draft_logits(hidden).unflatten(0, (len(newest), -1))
        tokens = [newest]
        for column in logits.unbind(1):
            bias = self.markov_bias(self.markov_embed(tokens[-1]))
            tokens.append(self._likeliest(column + bias))
        return torch.stack(tokens[1:], 1)
