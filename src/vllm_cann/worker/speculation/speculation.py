"""Speculation's part in each step.

Under async scheduling a step is planned before the last one's verdict is known, as if every draft
had stood. A device that queues its work moves the staged positions back by itself, and the host
waits for the verdict only where it needs a length, with the device's next work already queued.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from vllm_cann.ops import Backend
from vllm_cann.parallel.layout import Layout
from vllm_cann.parallel.passes import Needs
from vllm_cann.worker.inputs import InputBuffers
from vllm_cann.worker.requests import Batch, Request, Requests
from vllm_cann.worker.sampling import Samples
from vllm_cann.worker.speculation.drafter import Drafter
from vllm_cann.worker.speculation.ledger import NO_DRAFT, Ledger
from vllm_cann.worker.speculation.model import ModelDrafter
from vllm_cann.worker.speculation.ngram import NgramDrafter
from vllm_cann.worker.speculation.verification import Offer, Verdict


class Speculation:
    def __init__(
        self, layout: Layout, ops: Backend, requests: Requests, model: Any, is_last_stage: bool
    ) -> None:
        config, self._ops, self._requests = layout.config, ops, requests
        options: Any = config.speculative_config
        self.ledger = ledger = Ledger(ops, requests, options.num_speculative_tokens)
        self._is_async = bool(config.scheduler_config.async_scheduling)
        self._runs_ahead = self._is_async and ops.queues_work
        # Earlier stages wait for the drafts, so a pipeline cannot leave them to the next step.
        self._defers = self._runs_ahead and config.parallel_config.pipeline_parallel_size == 1
        self.drafter: Drafter | None = None
        if model is not None:
            self.drafter = ModelDrafter(layout, ops, model, requests, ledger)
        elif is_last_stage:
            sizes = options.prompt_lookup_min, options.prompt_lookup_max
            self.drafter = NgramDrafter(ledger, requests.token_ids, *sizes)
        self._wants_drafts = self._grammar_waits = False
        self._offer: Offer | None = None
        self._asked: tuple[list[Request], Callable[[], Sequence[Tensor]]] | None = None

    def batch(self, step: SchedulerOutput) -> Batch:
        self._wants_drafts = not step.skip_drafts
        self._grammar_waits = step.has_structured_output_spec_decode
        tokens = dict(step.num_scheduled_tokens)
        drafts = {name: len(ids) for name, ids in step.scheduled_spec_decode_tokens.items()}
        if not self._ops.queues_work:  # it knows the verdicts, and pays for each row of padding
            progress, counts = self.ledger.progress.tolist(), self.ledger.draft_counts.tolist()
            for name in tokens:
                if (request := self._requests[name]).is_in_ledger:
                    request.computed = progress[request.row]
                real = min(drafts.get(name, 0), counts[request.row] * request.is_in_ledger)
                tokens[name] -= drafts.get(name, 0) - real
                drafts[name] = real
        return self._requests.batch(tokens, drafts)

    def with_needs(self, needs: Needs, batch: Batch) -> Needs:
        if self.drafter is None:
            return needs
        needs = needs._replace(drafting=len(batch.sampling) * self._wants_drafts)
        return self.drafter.with_needs(needs, batch)

    def complete_inputs(self, batch: Batch, buffers: InputBuffers) -> None:
        """Correct what has been staged by the last verdicts, and put the last drafts in."""
        is_unsure = np.array([self._runs_ahead and r.is_in_ledger for r in batch.requests])
        if is_unsure.any():
            counts, progress = np.diff(batch.query_starts), self.ledger.progress_on_host
            facts = np.stack([batch.rows, batch.lengths - counts, is_unsure])
            rows, planned, mask = self._ops.to_device(facts, torch.int64)
            lags = (planned - self.ledger.progress[rows]) * mask
            buffers.move_back(
                batch,
                lags,
                lambda: np.where(is_unsure, progress()[batch.rows] + counts, batch.lengths),
            )
        if (self.drafter and self.drafter.finish()) or is_unsure.any():
            buffers.read_ids(batch.token_count)
        if self.drafter and len(batch.sampling):
            self._offer = offer = Offer(self._ops, self.ledger, batch)
            if self._grammar_waits:
                self._asked = offer.requests, self._ops.download([offer.drafts])

    def judge(self, samples: Samples) -> Verdict:
        assert self._offer is not None
        return self._offer.judge(samples)

    def draft(self, batch: Batch, verdict: Verdict | None, agreed: Needs) -> None:
        if self.drafter is None:
            return
        self.drafter.start(batch, verdict if self._wants_drafts else None, agreed)
        if not self._defers:
            self.drafter.finish()
        if verdict and self._offer and not self._is_async:
            drafts = self.ledger.drafts(verdict.rows)
            self._asked = self._offer.requests, self._ops.download([drafts])

    def take_drafts(self) -> DraftTokenIds | None:
        """The scheduler asks for the new ones; or if it is async, for those under way, which it
        builds grammar masks from."""
        asked, self._asked = self._asked, None
        if asked is None:
            return None
        requests, wait = asked
        lists = []
        for request, drafts in zip(requests, wait()[0].tolist(), strict=True):
            keeps_width = not self._ops.graphs_are_ragged and not request.params.structured_outputs
            lists.append([draft for draft in drafts if keeps_width or draft != NO_DRAFT])
        return DraftTokenIds([request.id for request in requests], lists)
