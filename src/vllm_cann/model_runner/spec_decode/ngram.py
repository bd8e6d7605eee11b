"""N-gram drafting: proposing what followed the previous occurrence of a request's last tokens."""

import torch
from torch import Tensor
from torch.nn import functional
from vllm.utils.math_utils import cdiv

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.model_runner.request_state import TOKEN_GROUP, InputBatch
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
        # To select rows from a slice of the table, an Ascend chip would first copy the whole slice.
        # The texts are therefore selected in groups of tokens.
        self._groups = token_ids.view(-1, TOKEN_GROUP)
        self._groups_per_row = token_ids.shape[1] // TOKEN_GROUP
        self._columns = torch.arange(self._groups_per_row, device=token_ids.device)
        self._sizes = (shortest, longest)

    def start(
        self, batch: InputBatch, verify_result: VerifyResult | None, dp_state: DPSyncState
    ) -> None:
        if verify_result is None:
            return
        spec_state = self._spec_state
        length = int(batch.seq_lens[batch.sampling].max()) + 1
        columns = self._columns[: cdiv(length, TOKEN_GROUP)]
        for rows in verify_result.rows.split(max(1, _TOKENS_AT_ONCE // length)):
            groups = rows[:, None] * self._groups_per_row + columns
            texts = self._groups.index_select(0, groups.view(-1)).view(len(rows), -1)
            newest = spec_state.progress.index_select(0, rows)[:, None]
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
    ending = texts.gather(1, (newest - backwards).clamp(min=0).long())
    # Both are indexed by the last position of a match.
    is_matching = positions < newest
    sizes = torch.zeros_like(texts)
    # Shifts of the flattened texts are contiguous. They reach into the previous text, so a match
    # is then cut at its own text's start.
    padded = functional.pad(texts.view(-1), (len(backwards), 0))
    shifts = padded.unfold(0, texts.numel(), 1).view(-1, *texts.shape).unbind()[1:]
    for shifted, token in zip(reversed(shifts), ending.T.contiguous()[..., None], strict=True):
        is_matching &= shifted == token
        sizes += is_matching
    sizes.clamp_(max=positions + 1)
    size = sizes.amax(1, keepdim=True)
    end = (positions * (sizes == size)).amax(1, keepdim=True)
    sources = end + 1 + offsets % (newest - end).clamp(min=1)
    return texts.gather(1, sources.clamp(max=length - 1)).masked_fill_(size < shortest, NO_DRAFT)
