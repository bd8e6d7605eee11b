"""Sampling parameters as arrays. Each request's are read once, since the set of requests changes
often, and reading hundreds of `SamplingParams` takes a millisecond."""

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
        *((name, np.bool_) for name in ("is_greedy", "is_seeded", "has_rules", "has_logprobs")),
    ]
)


def records_of(requests: Sequence[CachedRequest], vocabulary: int) -> NDArray[Any]:
    records = [request.sampling_record or _record(request, vocabulary) for request in requests]
    return np.frombuffer(b"".join(records), _RECORD)


def _record(request: CachedRequest, vocabulary: int) -> bytes:
    """Made, and kept with the request."""
    params = request.sampling_params
    is_greedy = params.sampling_type == SamplingType.GREEDY
    fields = {
        "temperature": 1 if is_greedy else params.temperature,
        "min_p": params.min_p,
        "top_p": params.top_p,
        "top_k": min(params.top_k, vocabulary) if params.top_k > 0 else vocabulary,
        "seed": (params.seed or 0) % 2**64,
        "is_greedy": is_greedy,
        "is_seeded": params.seed is not None,
        "has_rules": any(rule.is_asked_for(params) for rule in LOGITS_PROCESSORS),
        "has_logprobs": params.logprobs is not None or bool(params.logprob_token_ids),
    }
    values = tuple(fields[name] for name in _RECORD.names or ())
    request.sampling_record = np.array(values, _RECORD).tobytes()
    return request.sampling_record
