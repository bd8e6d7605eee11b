"""A step's results, copied to the host asynchronously until the scheduler asks for them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import ModelConfig
from vllm.outputs import RequestError
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.sample import PromptLogprobsOutput, SamplerOutput
from vllm_cann.model_runner.sample.failures import non_finite_error, sampling_error
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult
from vllm_cann.ops import Backend
from vllm_cann.scheduler.outputs import StepReport
from vllm_cann.supervision.activity import watched_step


class AsyncOutput(AsyncModelRunnerOutput):
    """A generation step's output.

    The constructor starts the copies; `get_output` waits for them.
    """

    def __init__(
        self,
        config: ModelConfig,
        ops: Backend,
        batch: InputBatch,
        samples: SamplerOutput | None,
        verify_result: VerifyResult | None,
        prompts: PromptLogprobsOutput,
        graph_statistics: CUDAGraphStat | None,
    ) -> None:
        self._config = config
        self._batch = batch
        self._graph_statistics = graph_statistics
        results = samples, verify_result and verify_result[1:], prompts
        if samples is None or samples.logprobs is not None or any(prompts):
            self._on_host = _download(ops, results)
        else:  # the common case, which skips the cost of flattening a tree
            wait = ops.download([samples.packed, *(verify_result or ())[1:]])

            def on_host() -> Any:
                packed, *counts = wait()
                return SamplerOutput(packed, None), counts or None, prompts

            self._on_host = on_host

    @watched_step
    def get_output(self) -> ModelRunnerOutput:
        batch = self._batch
        (samples, counts, prompts) = self._on_host()
        output = ModelRunnerOutput(
            req_ids=batch.req_ids,
            sampled_token_ids=_new_tokens(batch, samples, counts),
            prompt_logprobs_dict=prompts.top,
            prompt_token_id_logprobs_dict=prompts.chosen,
            cudagraph_stats=self._graph_statistics,
        )
        if counts is not None:
            drafted = np.zeros_like(batch.req_indices)
            drafted[batch.sampling] = counts[0].numpy()
            output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = (
                drafted.tolist()
            )
        if samples is not None and samples.logprobs is not None:
            ids, values, ranks, _ = samples.logprobs.tolists()
            output.logprobs = LogprobsLists(ids, values, ranks, batch.first_samples.tolist())
        errors = self._prompt_errors(prompts) | self._sampling_errors(samples)
        return StepReport(errors).added_to(output) if errors else output

    def _sampling_errors(self, samples: SamplerOutput | None) -> dict[str, RequestError]:
        if samples is None:
            return {}
        peaks = samples.packed.numpy()[1:].view(np.float32)  # `samples.peaks`, but faster
        if np.isfinite(peaks).all():
            return {}
        # Only a request's first sample can fail it: verification stops before a later failed one.
        errors = {}
        batch = self._batch
        for at in batch.sampling.tolist():
            request = batch.requests[at]
            first_peaks = peaks[:, batch.first_samples[at]]
            if not np.isfinite(first_peaks).all():
                errors[request.req_id] = sampling_error(
                    self._config, request.sampling_params, first_peaks
                )
        return errors

    def _prompt_errors(self, prompts: PromptLogprobsOutput) -> dict[str, RequestError]:
        top = [(request_id, scores.logprobs) for request_id, scores in prompts.top.items()]
        return {
            request_id: non_finite_error(self._config, "logits")
            for request_id, scores in (*top, *prompts.chosen.items())
            if not (scores < math.inf).all()  # -inf is a valid logprob
        }

    def get_kv_connector_output(self) -> None:
        return None


def _download(ops: Backend, tree: Any) -> Callable[[], Any]:
    """Like `Backend.download`, for tensors in nested containers."""
    leaves, structure = tree_flatten(tree)
    wait = ops.download([leaf for leaf in leaves if isinstance(leaf, Tensor)])

    def on_host() -> Any:
        copies = iter(wait())
        return tree_unflatten(
            [next(copies) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
        )

    return on_host


def _new_tokens(batch: InputBatch, samples: SamplerOutput | None, counts: Any) -> list[list[int]]:
    """Each request's new tokens: none during prefill, else one plus its accepted draft tokens."""
    if samples is None:
        return [[] for _ in batch.requests]
    if counts is None and len(batch.sampling) == len(batch.requests):
        singles: list[list[int]] = samples.packed.numpy()[:1].T.tolist()
        return singles
    tokens = samples.tokens.tolist()
    starts = batch.first_samples[:-1]
    ends = starts.copy()
    ends[batch.sampling] += 1 if counts is None else 1 + counts[1].numpy()
    return [tokens[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
