"""Pooling: computing embeddings, classes and scores from a step's hidden states."""

import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.cpu.pooling_runner import PoolingRunner

from vllm_cann.model_runner.request_state import InputBatch, RequestState
from vllm_cann.model_runner.sample.failures import non_finite_error
from vllm_cann.ops import Backend
from vllm_cann.scheduler.outputs import StepReport
from vllm_cann.supervision.activity import watched_step


def takes_token_types(config: ModelConfig, model: Any) -> bool:
    """Whether the model takes `token_type_ids`. If so it always gets them, as graphs require."""
    if config.using_transformers_backend():
        return getattr(config.hf_config, "type_vocab_size", 0) > 1
    return "token_type_ids" in inspect.signature(model.forward).parameters


class PoolerRunner:
    """An adapter between this runner's batches and vLLM's `PoolingRunner`."""

    def __init__(self, config: VllmConfig, ops: Backend, model: Any) -> None:
        self._ops = ops
        self.pooler = PoolingRunner(model, config)
        self._config = config.model_config
        self._prompt_lengths = torch.zeros(config.scheduler_config.max_num_seqs, dtype=torch.int64)
        self._req_indices: dict[str, int] = {}

    def update(self, step: SchedulerOutput, requests: RequestState) -> None:
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            if request_id in self._req_indices:
                self.pooler.remove_request(self._req_indices.pop(request_id))
        self.pooler.on_requests_finished(step.finished_req_ids)
        lengths = self._prompt_lengths.numpy()
        for new in step.scheduled_new_reqs:
            assert new.pooling_params is not None
            self._req_indices[new.req_id] = row = requests[new.req_id].req_index
            self.pooler.add_request(new.req_id, row, new.pooling_params, new.prompt_token_ids)
            lengths[row] = new.prompt_len

    def pool(self, hidden: Tensor, batch: InputBatch) -> "AsyncPoolingOutput":
        """Pool the batch.

        A result may be a view of `hidden`, so `hidden` must not be graph memory.
        """
        # These are the attributes that vLLM's pooling reads from its own batch and request state.
        step: Any = SimpleNamespace(
            req_ids=batch.req_ids,
            num_reqs=len(batch.requests),
            num_tokens=batch.num_tokens,
            idx_mapping=torch.from_numpy(batch.req_indices),
            idx_mapping_np=batch.req_indices,
            num_scheduled_tokens=np.diff(batch.query_start_loc),
            seq_lens_cpu_upper_bound=torch.from_numpy(batch.seq_lens),
            query_start_loc=self._ops.to_device(batch.query_start_loc, torch.int64),
        )
        requests: Any = SimpleNamespace(prompt_len=self._prompt_lengths, device="cpu")
        results, are_finished = self.pooler.pool(hidden, step, requests)
        return AsyncPoolingOutput(self._config, self._ops, step.req_ids, results, are_finished)


class AsyncPoolingOutput(AsyncModelRunnerOutput):
    """A pooling step's output. The constructor starts the copies; `get_output` waits for them."""

    def __init__(
        self, config: ModelConfig, ops: Backend, ids: list[str], results: Any, finished: list[bool]
    ) -> None:
        self._config = config
        self._ids = ids
        self._is_stacked = isinstance(results, Tensor)
        self._ready = [
            at
            for at, is_finished in enumerate(finished)
            if is_finished and (self._is_stacked or results[at] is not None)
        ]
        self._wait = ops.download(
            [results] if self._is_stacked else [results[at] for at in self._ready]
        )

    @watched_step
    def get_output(self) -> ModelRunnerOutput:
        """The results. A request whose prompt has more chunks to come gets None."""
        copies = self._wait()
        ready = copies[0][self._ready].unbind() if self._is_stacked else copies
        results = dict(zip(self._ready, ready, strict=True))
        output = ModelRunnerOutput(
            req_ids=self._ids, pooler_output=[results.get(at) for at in range(len(self._ids))]
        )
        if all(copy.isfinite().all() for copy in copies):
            return output
        failed = [self._ids[at] for at, result in results.items() if not result.isfinite().all()]
        error = non_finite_error(self._config, "pooled results")
        return StepReport(dict.fromkeys(failed, error)).added_to(output)

    def get_kv_connector_output(self) -> None:
        return None
