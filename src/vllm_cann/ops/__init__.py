"""The operator interface, its plain reference, and the suite that holds back ends to both."""

from vllm_cann.ops.interface import Backend, Graph
from vllm_cann.ops.kv_cache import KVCache
from vllm_cann.ops.quant import (
    GROUP,
    ActivationQuant,
    QuantizedActivation,
    QuantizedLinear,
    QuantizedWeight,
)
from vllm_cann.ops.types import (
    AttentionMetadata,
    AttentionOptions,
    MambaMetadata,
    NotRecordableError,
    UnsupportedError,
)

__all__ = [
    "GROUP",
    "ActivationQuant",
    "AttentionMetadata",
    "AttentionOptions",
    "Backend",
    "Graph",
    "KVCache",
    "MambaMetadata",
    "NotRecordableError",
    "QuantizedActivation",
    "QuantizedLinear",
    "QuantizedWeight",
    "UnsupportedError",
]
