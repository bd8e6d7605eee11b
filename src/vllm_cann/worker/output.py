"""A step's results: on their way to the host until the scheduler asks for them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from vllm_cann.ops import Backend
from vllm_cann.worker.requests import Batch
from vllm_cann.worker.sampling import PromptScores, Samples
from vllm_cann.worker.speculation.verification import Verdict


class StepOutput(AsyncModelRunnerOutput):
    def __init__(
        self,
        ops: Backend,
        batch: Batch,
        samples: Samples | None,
        verdict: Verdict | None,
        prompts: PromptScores,
        graph_statistics: CUDAGraphStat | None,
    ) -> None:
        self._batch, self._graph_statistics = batch, graph_statistics
        results = samples, verdict and verdict[1:], prompts
        if samples is None or samples.logprobs is not None or any(prompts):
            self._on_host = _download(ops, results)
        else:  # as in most steps, which need not pay for walking a tree
            wait = ops.download([samples.tokens, *(verdict or ())[1:]])

            def on_host() -> Any:
                tokens, *counts = wait()
                return Samples(tokens, None), counts or None, prompts

            self._on_host = on_host

    def get_output(self) -> ModelRunnerOutput:
        batch, (samples, counts, prompts) = self._batch, self._on_host()
        output = ModelRunnerOutput(
            req_ids=batch.ids,
            sampled_token_ids=_new_tokens(batch, samples, counts),
            prompt_logprobs_dict=prompts.top,
            prompt_token_id_logprobs_dict=prompts.chosen,
            cudagraph_stats=self._graph_statistics,
        )
        if counts is not None:
            drafted = np.zeros_like(batch.rows)
            drafted[batch.sampling] = counts[0].numpy()
            output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = (
                drafted.tolist()
            )
        if samples is not None and samples.logprobs is not None:
            ids, values, ranks, _ = samples.logprobs.tolists()
            output.logprobs = LogprobsLists(ids, values, ranks, batch.first_samples.tolist())
        return output

    def get_kv_connector_output(self) -> None:
        return None


def _download(ops: Backend, tree: Any) -> Callable[[], Any]:
    """As `Backend.download`, for the tensors in nested containers."""
    leaves, structure = tree_flatten(tree)
    wait = ops.download([leaf for leaf in leaves if isinstance(leaf, Tensor)])

    def on_host() -> Any:
        copies = iter(wait())
        return tree_unflatten(
            [next(copies) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
        )

    return on_host


def _new_tokens(batch: Batch, samples: Samples | None, counts: Any) -> list[list[int]]:
    """Of each request: none in a prefill, else one, and one more for each draft that stood."""
    if samples is None:
        return [[] for _ in batch.requests]
    if counts is None and len(batch.sampling) == len(batch.requests):
        return samples.tokens.unsqueeze(1).tolist()
    tokens, starts = samples.tokens.tolist(), batch.first_samples[:-1]
    ends = starts.copy()
    ends[batch.sampling] += 1 if counts is None else 1 + counts[1].numpy()
    return [tokens[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
