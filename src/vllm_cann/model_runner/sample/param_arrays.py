"""Sampling parameters as NumPy records.

Each request's parameters are read only once, because batches change often and reading hundreds of
`SamplingParams` takes a millisecond.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.sampling_params import SamplingType

from vllm_cann.model_runner.request_state import CachedRequest
from vllm_cann.model_runner.sample.logits_processors import LOGITS_PROCESSORS

_RECORD = np.dtype(
    [
        *((name, np.float64) for name in ("temperature", "min_p", "top_p")),
        ("top_k", np.int64),
        ("seed", np.uint64),
        *(
            (name, np.bool_)
            for name in ("is_greedy", "is_seeded", "has_processors", "has_logprobs")
        ),
    ]
)


def records_of(requests: Sequence[CachedRequest], vocab_size: int) -> NDArray[Any]:
    records = [request.sampling_record or _record(request, vocab_size) for request in requests]
    return np.frombuffer(b"".join(records), _RECORD)


def _record(request: CachedRequest, vocab_size: int) -> bytes:
    """Pack the request's parameters, and cache the result on the request."""
    params = request.sampling_params
    is_greedy = params.sampling_type == SamplingType.GREEDY
    fields = {
        "temperature": 1 if is_greedy else params.temperature,
        "min_p": params.min_p,
        "top_p": params.top_p,
        "top_k": min(params.top_k, vocab_size) if params.top_k > 0 else vocab_size,
        "seed": (params.seed or 0) % 2**64,
        "is_greedy": is_greedy,
        "is_seeded": params.seed is not None,
        "has_processors": any(processor.is_asked_for(params) for processor in LOGITS_PROCESSORS),
        "has_logprobs": params.logprobs is not None or bool(params.logprob_token_ids),
    }
    values = tuple(fields[name] for name in _RECORD.names or ())
    request.sampling_record = np.array(values, _RECORD).tobytes()
    return request.sampling_record
