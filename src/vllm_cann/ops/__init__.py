"""The operator interface, its reference implementation, and the conformance suite."""

from vllm_cann.ops.interface import Backend, Graph
from vllm_cann.ops.kv_cache import KVCache
from vllm_cann.ops.quant import (
    GROUP,
    INT8_DYNAMIC,
    INT8_PER_TOKEN,
    INT8_STATIC,
    QuantizedActivation,
    QuantizedLinear,
    QuantizedWeight,
    QuantSpec,
    QuantSupport,
)
from vllm_cann.ops.types import (
    AttentionMetadata,
    AttentionOptions,
    GatedActivation,
    MambaMetadata,
    NotRecordableError,
    QKNorms,
    UnsupportedError,
)

__all__ = [
    "GROUP",
    "INT8_DYNAMIC",
    "INT8_PER_TOKEN",
    "INT8_STATIC",
    "AttentionMetadata",
    "AttentionOptions",
    "Backend",
    "GatedActivation",
    "Graph",
    "KVCache",
    "MambaMetadata",
    "NotRecordableError",
    "QKNorms",
    "QuantSpec",
    "QuantSupport",
    "QuantizedActivation",
    "QuantizedLinear",
    "QuantizedWeight",
    "UnsupportedError",
]
