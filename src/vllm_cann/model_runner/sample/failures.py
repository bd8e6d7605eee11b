"""Errors for requests whose logits allow no token, or whose results are NaN or infinite."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import ModelConfig
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams

from vllm_cann.config import Settings
from vllm_cann.config.sampling_errors import no_token_problem, overflow_problem
from vllm_cann.scheduler.outputs import CLIENT_ERROR


def sampling_error(
    config: ModelConfig, params: SamplingParams, peaks: NDArray[np.float32]
) -> RequestError:
    """The error for a failed sample. `peaks` is the sample's column of `SamplerOutput.peaks`."""
    problem = None
    if math.isfinite(peaks[0]):
        is_empty = peaks[-1] == -math.inf
        masked = config.masked_token_ids or ()
        problem = no_token_problem(params, masked) if is_empty else overflow_problem(params)
    return RequestError(CLIENT_ERROR, problem) if problem else non_finite_error(config, "logits")


def non_finite_error(config: ModelConfig, results: str) -> RequestError:
    message = f"The model computed NaN or infinite {results} for this request. "
    chip = Settings.from_environment().chip
    if config.dtype != torch.float16:
        message += "Check the weights of the checkpoint, and of any adapter, for such values."
    elif chip is None or "bfloat16" in chip.dtypes:
        message += "The likely cause is an overflow of float16. Serve it with --dtype bfloat16."
    else:
        message += (
            f"The likely cause is an overflow of float16, the only type of the {chip}. Serve a "
            "model that is stable in float16, or use bfloat16 on an A2 or A3."
        )
    return RequestError("non_finite_output", message)
