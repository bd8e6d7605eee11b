"""Each request's exact progress and number of draft tokens.

Both depend on sampled tokens, so they are kept on the device. The draft tokens themselves are
stored in `RequestState.token_ids`, after the request's newest token.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_cann.model_runner.request_state import CachedRequest, Integers, RequestState
from vllm_cann.ops import Backend
from vllm_cann.ops.counting import count_true

NO_DRAFT = -1  # the value that vLLM pads draft tokens with


class SpecDecodeState:
    """The device-side counts of computed tokens and draft tokens, indexed by `req_index`."""

    def __init__(self, ops: Backend, requests: RequestState, drafts: int) -> None:
        self._ops = ops
        self._token_ids = requests.token_ids
        # The position of each request's newest token, at which its next step starts.
        # It is int32, because the 310P stores int64 by index only on its AI CPU.
        self.progress = torch.zeros(requests.capacity, dtype=torch.int32, device=ops.device)
        self.draft_counts = torch.zeros_like(self.progress)
        self.offsets = torch.arange(drafts, device=ops.device)
        self.progress_on_host = self._download()

    def advance(self, requests: Sequence[CachedRequest], rows: Tensor, progress: Tensor) -> None:
        self.progress.index_copy_(0, rows, progress)
        self.draft_counts.index_copy_(0, rows, torch.zeros_like(progress))
        self.progress_on_host = self._download()
        for request in requests:
            request.has_spec_decode_state = True

    def store_drafts(self, rows: Tensor, drafts: Tensor) -> None:
        """Store draft tokens, [rows, k]. A row may be padded at its end with `NO_DRAFT`."""
        indices = self._newest(rows)[:, None] + (self.offsets + 1)
        self._token_ids.view(-1).index_copy_(
            0, indices.view(-1), drafts.clamp(min=0).int().view(-1)
        )
        self.draft_counts.index_copy_(0, rows, count_true(drafts != NO_DRAFT))

    def drafts(self, rows: Tensor) -> Tensor:
        tokens = self._token_ids.view(-1)[self._newest(rows)[:, None] + (self.offsets + 1)]
        return tokens.masked_fill_(self.offsets >= self.draft_counts[rows, None], NO_DRAFT)

    def entries(self, rows: Tensor) -> Tensor:
        """Pack each row's progress, newest token and draft tokens, for other pipeline stages."""
        newest = self._token_ids.view(-1)[self._newest(rows), None]
        return torch.cat([self.progress[rows, None], newest, self.drafts(rows)], 1)

    def enter(self, requests: Sequence[CachedRequest], entries: Tensor) -> None:
        """Store what `entries` packed on the last pipeline stage."""
        rows = self._ops.to_device([request.req_index for request in requests], torch.int64)
        self.advance(requests, rows, entries[:, 0].contiguous())
        self._token_ids.view(-1).index_copy_(0, self._newest(rows), entries[:, 1].contiguous())
        self.store_drafts(rows, entries[:, 2:].contiguous())

    def _newest(self, rows: Tensor) -> Tensor:
        return rows * self._token_ids.shape[1] + self.progress[rows]

    def _download(self) -> Callable[[], Integers]:
        wait = self._ops.download([self.progress])
        return lambda: wait()[0].numpy().astype(np.int64)
