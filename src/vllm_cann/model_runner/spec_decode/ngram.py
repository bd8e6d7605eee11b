"""Drafts from a request's own text: what followed the last time that its newest tokens appeared."""

import torch
from torch import Tensor

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult
from vllm_cann.model_runner.spec_decode.speculator import Speculator
from vllm_cann.model_runner.spec_decode.state import NO_DRAFT, SpecDecodeState

_TOKENS_AT_ONCE = 2**22  # the search takes about 20 bytes for each


class NgramSpeculator(Speculator):
    def __init__(
        self, spec_state: SpecDecodeState, token_ids: Tensor, shortest: int, longest: int
    ) -> None:
        self._spec_state, self._token_ids, self._sizes = spec_state, token_ids, (shortest, longest)

    def start(self, batch: InputBatch, verdict: VerifyResult | None, dp_state: DPSyncState) -> None:
        if verdict is None:
            return
        spec_state, length = self._spec_state, int(batch.seq_lens[batch.sampling].max()) + 1
        for rows in verdict.rows.split(max(1, _TOKENS_AT_ONCE // length)):
            texts, newest = self._token_ids[:, :length][rows], spec_state.progress[rows, None]
            spec_state.store_drafts(
                rows, continuations(texts, newest, spec_state.offsets, *self._sizes)
            )


def continuations(
    texts: Tensor, newest: Tensor, offsets: Tensor, shortest: int, longest: int
) -> Tensor:
    """For each text, what follows the longest earlier match of its ending; of equals, the latest.

    `newest` is a column of the positions at which the texts end. A match that runs into the
    ending is a loop, and its continuation goes round it.
    """
    length = texts.shape[1]
    positions = torch.arange(length, dtype=torch.int32, device=texts.device)
    backwards = positions[: min(longest, length)]
    ending = texts.gather(1, (newest - backwards).clamp(min=0))
    is_matching, sizes = positions < newest, torch.zeros_like(texts)  # by the match's last position
    for back in range(len(backwards)):
        is_same = texts[:, : length - back] == ending[:, back, None]
        is_matching = is_matching[:, back - length :] & is_same
        sizes[:, back:] += is_matching
    size = sizes.amax(1, keepdim=True)
    end = (positions * (sizes == size)).amax(1, keepdim=True)
    sources = end + 1 + offsets % (newest - end).clamp(min=1)
    return texts.gather(1, sources.clamp(max=length - 1)).masked_fill_(size < shortest, NO_DRAFT)
