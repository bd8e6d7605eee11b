"""N-gram drafting: proposing what followed the previous occurrence of a request's last tokens."""

import torch
from torch import Tensor

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult
from vllm_cann.model_runner.spec_decode.speculator import Speculator
from vllm_cann.model_runner.spec_decode.state import NO_DRAFT, SpecDecodeState

_TOKENS_AT_ONCE = 2**22  # the search takes about 20 bytes per token


class NgramSpeculator(Speculator):
    """A speculator that searches each request's own tokens, on the device."""

    def __init__(
        self, spec_state: SpecDecodeState, token_ids: Tensor, shortest: int, longest: int
    ) -> None:
        self._spec_state = spec_state
        self._token_ids = token_ids
        self._sizes = (shortest, longest)

    def start(
        self, batch: InputBatch, verify_result: VerifyResult | None, dp_state: DPSyncState
    ) -> None:
        if verify_result is None:
            return
        spec_state = self._spec_state
        length = int(batch.seq_lens[batch.sampling].max()) + 1
        for rows in verify_result.rows.split(max(1, _TOKENS_AT_ONCE // length)):
            texts = self._token_ids[:, :length][rows]
            newest = spec_state.progress[rows, None]
            spec_state.store_drafts(
                rows, continuations(texts, newest, spec_state.offsets, *self._sizes)
            )


def continuations(
    texts: Tensor, newest: Tensor, offsets: Tensor, shortest: int, longest: int
) -> Tensor:
    """For each text, the tokens after the longest earlier match of its suffix.

    The latest match wins a tie. `newest` is a column with the last position of each text. A
    continuation that reaches the end of the text repeats from the end of the match.
    """
    length = texts.shape[1]
    positions = torch.arange(length, dtype=torch.int32, device=texts.device)
    backwards = positions[: min(longest, length)]
    ending = texts.gather(1, (newest - backwards).clamp(min=0))
    # Both are indexed by the last position of a match.
    is_matching = positions < newest
    sizes = torch.zeros_like(texts)
    for back in range(len(backwards)):
        is_same = texts[:, : length - back] == ending[:, back, None]
        is_matching = is_matching[:, back - length :] & is_same
        sizes[:, back:] += is_matching
    size = sizes.amax(1, keepdim=True)
    end = (positions * (sizes == size)).amax(1, keepdim=True)
    sources = end + 1 + offsets % (newest - end).clamp(min=1)
    return texts.gather(1, sources.clamp(max=length - 1)).masked_fill_(size < shortest, NO_DRAFT)
