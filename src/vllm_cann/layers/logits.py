"""The LM head's logits on the back end. Importing this module registers them with vLLM."""

from functools import partial

from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_cann.distributed.finegrained_tp import FineGrainedTPLMHead
from vllm_cann.model_loader.packing import PackedEmbeddingMethod
from vllm_cann.quantization.linear import QuantizedLinearMethod


@LogitsProcessor.register_oot
class CannLogitsProcessor(LogitsProcessor):
    """A logits processor that returns float32. bfloat16 rounds large logits to steps of 0.125."""

    def _get_logits(
        self,
        hidden_states: Tensor,
        lm_head: VocabParallelEmbedding,
        embedding_bias: Tensor | None,
        skip_gather: bool = False,
    ) -> Tensor | None:
        if not (isinstance(lm_head, FineGrainedTPLMHead) and lm_head.part):
            return super()._get_logits(hidden_states, lm_head, embedding_bias, skip_gather)
        apply_head = partial(self._apply_head, lm_head, embedding_bias=embedding_bias)
        return lm_head.logits_by(apply_head, hidden_states)[:, : self.org_vocab_size]

    def _apply_head(
        self, lm_head: VocabParallelEmbedding, hidden_states: Tensor, embedding_bias: Tensor | None
    ) -> Tensor:
        method = lm_head.quant_method
        assert isinstance(method, PackedEmbeddingMethod | QuantizedLinearMethod)
        logits = method.logits(lm_head, hidden_states, embedding_bias)
        if adapt := getattr(lm_head, "adapt_logits", None):  # LoRA
            adapt(logits, hidden_states)
        return logits
