"""A step's results: on their way to the host until the scheduler asks for them."""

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
        self._leaves, self._structure = tree_flatten((samples, verdict and verdict[1:], prompts))
        self._wait = ops.download([leaf for leaf in self._leaves if isinstance(leaf, Tensor)])

    def get_output(self) -> ModelRunnerOutput:
        batch, (samples, counts, prompts) = self._batch, self._on_host()
        output = ModelRunnerOutput(
            req_ids=[request.id for request in batch.requests],
            sampled_token_ids=[[] for _ in batch.requests],
            prompt_logprobs_dict=prompts.top,
            prompt_token_id_logprobs_dict=prompts.chosen,
            cudagraph_stats=self._graph_statistics,
        )
        if samples is None:
            return output
        sampling, tokens = batch.sampling.tolist(), samples.tokens.tolist()
        first_rows, accepted = batch.first_samples.tolist(), [0] * len(sampling)
        if counts is not None:
            drafted, accepted = np.zeros_like(batch.rows), counts[1].tolist()
            drafted[batch.sampling] = counts[0].numpy()
            output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = (
                drafted.tolist()
            )
        for at, count in zip(sampling, accepted, strict=True):
            output.sampled_token_ids[at] = tokens[first_rows[at] : first_rows[at] + count + 1]
        if samples.logprobs is not None:
            ids, values, ranks, _ = samples.logprobs.tolists()
            output.logprobs = LogprobsLists(ids, values, ranks, first_rows)
        return output

    def get_kv_connector_output(self) -> None:
        return None

    def _on_host(self) -> Any:
        copies = iter(self._wait())
        leaves = [next(copies) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._structure)
