"""The operator interface, its plain reference, and the suite that holds back ends to both."""

from vllm_cann.ops.interface import (
    AttentionBatch,
    AttentionOptions,
    Backend,
    Graph,
    KVCache,
    NotRecordableError,
    UnsupportedError,
)

__all__ = [
    "AttentionBatch",
    "AttentionOptions",
    "Backend",
    "Graph",
    "KVCache",
    "NotRecordableError",
    "UnsupportedError",
]
