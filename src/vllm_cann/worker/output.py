"""A step's results: on the device until the scheduler asks for them."""

from dataclasses import dataclass

import numpy as np
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from vllm_cann.worker.requests import Batch
from vllm_cann.worker.sampling import PromptScores, Samples


@dataclass(frozen=True)
class StepOutput(AsyncModelRunnerOutput):
    batch: Batch
    samples: Samples | None
    prompts: PromptScores
    graph_statistics: CUDAGraphStat | None

    def get_output(self) -> ModelRunnerOutput:
        batch, samples, prompts = self.batch, self.samples, self.prompts
        output = ModelRunnerOutput(
            req_ids=[request.id for request in batch.requests],
            sampled_token_ids=[[] for _ in batch.requests],
            prompt_logprobs_dict={id: top.to_cpu_nonblocking() for id, top in prompts.top.items()},
            prompt_token_id_logprobs_dict={id: rows.cpu() for id, rows in prompts.chosen.items()},
            cudagraph_stats=self.graph_statistics,
        )
        if samples is None:
            return output
        for at, token in zip(batch.sampling.tolist(), samples.tokens.tolist(), strict=True):
            output.sampled_token_ids[at].append(token)
        if samples.logprobs is not None:
            # Requests that are still in prefill have no row.
            first_rows = np.searchsorted(batch.sampling, np.arange(len(batch.requests) + 1))
            ids, values, ranks, _ = samples.logprobs.tolists()
            output.logprobs = LogprobsLists(ids, values, ranks, first_rows.tolist())
        return output

    def get_kv_connector_output(self) -> None:
        return None
