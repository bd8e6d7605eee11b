"""A step's input tensors, kept at fixed addresses for graphs and uploaded in one copy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_cann.model_runner.mamba import MambaStates
from vllm_cann.model_runner.request_state import InputBatch, Integers, RequestState
from vllm_cann.ops import AttentionMetadata, Backend, MambaMetadata
from vllm_cann.ops.kv_cache import slot_mapping

_ALIGNMENT = 512


@dataclass(frozen=True)
class ModelInputs:
    """Views of the input buffers for one padded batch size."""

    arguments: dict[str, Tensor | None]  # keyword arguments of the model's `forward`
    query_start_loc_np: NDArray[np.int32]
    # By layer name. The layers of a KV cache group share one object.
    batches: dict[str, AttentionMetadata | MambaMetadata]


@dataclass(frozen=True)
class ExtraInputs:
    """The inputs that some models take in addition to token ids and positions."""

    rope_axes: int = 0  # M-RoPE: the number of positions per token
    token_types: bool = False
    lookaheads: bool = False  # for images whose tokens attend both ways
    embeddings: Tensor | None = None  # the `inputs_embeds` buffer, filled by `MultiModalRunner`
    ids_beside_embeddings: bool = False
    decode_query_len: int = 1  # the most tokens that a decoding request has in a step
    only_writes_cache: bool = False  # attention stores keys and values, and gives no output
    id_shift: int = 0  # position p gets the id of token p + id_shift
    positions: int | None = None  # positions are clipped to this many, if requests may be longer
    # LongRoPE: the positions of a request longer than this are offset by it, which selects the
    # table of long factors.
    long_rope_threshold: int | None = None
    mamba: MambaStates | None = None  # None for a draft model, which has no Mamba layers


class InputBuffers:
    """One host buffer and one device buffer, each divided into the same named input tensors."""

    def __init__(
        self, ops: Backend, requests: RequestState, max_tokens: int, extras: ExtraInputs
    ) -> None:
        self._ops = ops
        self._requests = requests
        self.extras = extras
        self._padding_slots = [
            np.arange(max_tokens) % group.page_size // (group.tokens_per_entry or 1)
            for group in requests.groups
        ]
        self._max_requests = requests.capacity
        samples = min(max_tokens, self._max_requests * extras.decode_query_len)
        # Both are None while the lengths that the staged batch was planned with are exact.
        self._wait_for_seq_lens: Callable[[], Integers] | None = None
        self._exact_seq_lens: Integers | None = None
        fields: dict[object, tuple[int, torch.dtype]] = {
            "token_sources": (max_tokens, torch.int64),  # indices into the flattened `token_ids`
            "positions": (max_tokens * max(1, extras.rope_axes), torch.int64),
            "token_types": (max_tokens * extras.token_types, torch.int32),
            "lookaheads": (max_tokens * extras.lookaheads, torch.int32),
            "query_start_loc": (self._max_requests + 1, torch.int32),
            "seq_lens": (self._max_requests, torch.int32),
            "sampled_tokens": (samples, torch.int64),
            "sampled_targets": (samples, torch.int64),
            "draws": (samples, torch.float32),
        }
        if any(group.is_cross for group in requests.groups):
            fields["encoder_lens"] = self._max_requests, torch.int32
        tables = {}
        for at, group in enumerate(requests.groups):
            if group.is_mamba:
                fields["blocks", at] = self._max_requests * extras.decode_query_len, torch.int32
            else:
                fields["slots", at] = max_tokens, torch.int32
                tables["block_table", at] = requests.block_tables[at].size, torch.int32
        # The block tables come last, so that the upload can omit the last table's unused rows.
        fields.update(tables.items())
        spans = {}
        end = 0
        for name, (count, dtype) in fields.items():
            start = end + -end % _ALIGNMENT
            end = start + count * dtype.itemsize
            spans[name] = slice(start, end), dtype
        self._row_bytes = (end - start) // self._max_requests if tables else 0
        self._sent_bytes = end
        self._sampling_bytes = slice(spans["sampled_tokens"][0].start, spans["draws"][0].stop)
        self._host_bytes = torch.zeros(end, dtype=torch.uint8)
        self._device_bytes = torch.zeros_like(self._host_bytes, device=requests.token_ids.device)
        self._host = {n: self._host_bytes[at].view(t).numpy() for n, (at, t) in spans.items()}
        self._device = {n: self._device_bytes[at].view(t) for n, (at, t) in spans.items()}
        # Block tables take megabytes at long context lengths, so on the CPU they are written in
        # place.
        if self._device_bytes.is_cpu and tables:
            self._host |= {name: self._device[name].numpy() for name in tables}
            self._sent_bytes = min(spans[name][0].start for name in tables)
            self._row_bytes = 0
        self.token_ids = requests.token_ids.new_zeros(max_tokens)
        self._all_ids = requests.token_ids.view(-1)
        # Views by their size. Slicing a tensor costs about as much as a launch.
        self._uploads: dict[int, tuple[Tensor, Tensor]] = {}
        self._id_views: dict[int, tuple[Tensor, Tensor]] = {}
        self._sampler_views: dict[int, list[Tensor]] = {}

    def stage(
        self, batch: InputBatch, padded_tokens: int, draws: np.ndarray | None = None, width: int = 1
    ) -> None:
        """Fill the buffers for `batch`, pad them to `padded_tokens`, and upload them.

        If `width` is above 1, the padding is made of dummy requests of `width` tokens each.
        """
        requests = self._requests
        self._wait_for_seq_lens = self._exact_seq_lens = None
        row_length = requests.token_ids.shape[1]
        rows = batch.token_rows
        positions: np.ndarray = batch.positions
        padded_requests = min(padded_tokens // width, self._max_requests)

        sources = rows * row_length + positions + self.extras.id_shift
        self._put("token_sources", sources, padded_tokens, 0)
        if axes := self.extras.rope_axes:
            self._put("positions", _by_axis(batch, positions, axes).ravel(), padded_tokens * axes)
        else:
            self._put("positions", self._rope_indices(batch, positions), padded_tokens, 0)
        if self.extras.token_types:
            spans = np.array([request.second_text for request in batch.requests]).reshape(-1, 2)
            start, end = spans.repeat(np.diff(batch.query_start_loc), 0).T
            self._put("token_types", (start <= positions) & (positions < end), padded_tokens)
        if self.extras.lookaheads:
            self._put("lookaheads", batch.lookaheads(), padded_tokens)
        starts = batch.query_start_loc if width == 1 else np.arange(padded_requests + 1) * width
        self._put("query_start_loc", starts, padded_requests + 1, batch.num_tokens)
        self._put("seq_lens", batch.seq_lens, padded_requests, width)
        self._put_sampling(batch, draws)
        longest = int(batch.seq_lens.max(initial=width))
        if mamba := self.extras.mamba:
            for at, blocks in mamba.blocks(batch).items():
                self._put(("blocks", at), blocks.ravel(), padded_requests * mamba.width)
        for at, group in enumerate(requests.groups):
            table = requests.block_tables[at]
            size = group.page_size
            if group.tokens_per_entry is None:
                continue
            if group.is_cross:  # the step's tokens only read it, so they have no slots
                encoder_lens = np.array([request.encoder_len for request in batch.requests])
                self._put("encoder_lens", encoder_lens, padded_requests, 1)
                columns = cdiv(int(encoder_lens.max(initial=1)), size)
            else:
                blocks = table[rows, positions // size]
                slots = slot_mapping(blocks, positions, size, group.tokens_per_entry)
                padding_slots = self._padding_slots[at][batch.num_tokens : padded_tokens]
                self._put(("slots", at), slots, padded_tokens, padding_slots)
                columns = cdiv(longest, size)
            staged = self._host["block_table", at].reshape(table.shape)[:, :columns]
            staged[: len(batch.req_indices)] = table[batch.req_indices, :columns]
            # Clear the padding rows. A stale row may name a block that a KV transfer is filling, or
            # that now stores a Mamba state.
            staged[len(batch.req_indices) : padded_requests] = 0

        end = self._sent_bytes - (self._max_requests - padded_requests) * self._row_bytes
        if end not in self._uploads:
            self._uploads[end] = self._host_bytes[:end], self._device_bytes[:end]
        self._ops.upload(*self._uploads[end])
        self.read_ids(padded_tokens)

    def _rope_indices(self, batch: InputBatch, positions: np.ndarray) -> np.ndarray:
        if limit := self.extras.positions:
            positions = positions.clip(max=limit - 1)
        if threshold := self.extras.long_rope_threshold:
            # A request that outgrows the short factors is rescheduled as a new request, so
            # `prefill_len` decides.
            is_long = np.array([r.prefill_len > threshold for r in batch.requests], dtype=bool)
            positions = positions + threshold * is_long.repeat(np.diff(batch.query_start_loc))
        return positions

    def read_ids(self, tokens: int) -> None:
        """Gather the first `tokens` input ids from the requests' tokens, on the device."""
        if tokens not in self._id_views:
            self._id_views[tokens] = self._device["token_sources"][:tokens], self.token_ids[:tokens]
        indices, ids = self._id_views[tokens]
        torch.index_select(self._all_ids, 0, indices, out=ids)

    def move_back(
        self, batch: InputBatch, lags: Tensor, exact_seq_lens: Callable[[], Integers]
    ) -> None:
        """Move each staged request back by its lag, on the device.

        The lag is the number of draft tokens that the scheduler assumed accepted and that were
        rejected. `exact_seq_lens` blocks until the host knows the corrected lengths, so it is not
        called before `sync_seq_lens`.
        """
        device = self._device
        tokens = batch.num_tokens
        self._wait_for_seq_lens = exact_seq_lens
        counts = np.diff(batch.query_start_loc)
        host_values = np.stack([np.arange(len(counts)).repeat(counts), batch.positions])
        token_to_request, positions = self._ops.to_device(host_values, torch.int64)
        by_token = lags[token_to_request]
        axes = max(1, self.extras.rope_axes)
        positions = (positions - by_token).int()
        device["token_sources"][:tokens].sub_(by_token)
        device["positions"].view(-1, axes)[:tokens].sub_(by_token[:, None])
        device["seq_lens"][: len(counts)].sub_(lags.int())
        if mamba := self.extras.mamba:
            for at, blocks in mamba.exact_blocks.items():
                device["blocks", at][: blocks.numel()].copy_(blocks.view(-1))
        for at, group in enumerate(self._requests.groups):
            if group.is_mamba:
                continue
            table = device["block_table", at].view(self._max_requests, -1)
            size = group.page_size
            # A Python divisor would make this int64, which the 310P divides on its AI CPU.
            columns = positions // positions.new_full((1,), size)
            blocks = table[token_to_request, columns]
            slots = slot_mapping(blocks, positions, size, group.tokens_per_entry or 1)
            device["slots", at][:tokens].copy_(slots)

    def sync_seq_lens(self) -> None:
        """Replace the planned lengths in the host buffer by the exact ones.

        Blocks until the previous step's draft tokens are verified.
        """
        if self._wait_for_seq_lens is not None:
            self._exact_seq_lens = self._wait_for_seq_lens()
            self._wait_for_seq_lens = None
            self._put("seq_lens", self._exact_seq_lens)
            if self.extras.mamba:
                self.extras.mamba.settle(self._exact_seq_lens)

    def exact_batch(self, planned: InputBatch) -> InputBatch:
        """The staged batch, `planned`, with its exact lengths. Blocks like `sync_seq_lens`."""
        self.sync_seq_lens()
        if self._exact_seq_lens is None:
            return planned
        return planned.with_seq_lens(self._exact_seq_lens)

    def stage_sampling(self, batch: InputBatch, draws: np.ndarray | None) -> None:
        """Upload only the sampler's inputs again, for a batch whose lengths are now exact."""
        self._put_sampling(batch, draws)
        span = self._sampling_bytes
        self._ops.upload(self._host_bytes[span], self._device_bytes[span])

    def _put_sampling(self, batch: InputBatch, draws: np.ndarray | None) -> None:
        row_starts = batch.req_indices[batch.sampled_requests] * self._requests.token_ids.shape[1]
        self._put("sampled_tokens", batch.sampled_tokens)
        self._put("sampled_targets", row_starts + batch.sampled_positions)
        if draws is not None:
            self._put("draws", draws)

    def for_model(self, padded_tokens: int, width: int = 1) -> ModelInputs:
        batches: dict[str, AttentionMetadata | MambaMetadata] = {}
        requests = min(padded_tokens // width, self._max_requests)
        for at, group in enumerate(self._requests.groups):
            batches |= dict.fromkeys(group.layers, self._for_group(at, padded_tokens, requests))
        extras = self.extras
        positions = self._device["positions"]
        arguments: dict[str, Tensor | None] = {
            "input_ids": self.token_ids[:padded_tokens],
            "positions": positions[:padded_tokens],
        }
        if extras.rope_axes:
            arguments["positions"] = positions.view(-1, extras.rope_axes)[:padded_tokens].T
        if extras.token_types:
            arguments["token_type_ids"] = self._device["token_types"][:padded_tokens]
        if extras.embeddings is not None:
            arguments["inputs_embeds"] = extras.embeddings[:padded_tokens]
            if not extras.ids_beside_embeddings:
                arguments["input_ids"] = None
        return ModelInputs(arguments, self._host["query_start_loc"][: requests + 1], batches)

    def _for_group(
        self, at: int, padded_tokens: int, requests: int
    ) -> AttentionMetadata | MambaMetadata:
        device = self._device
        host = self._host
        starts = device["query_start_loc"][: requests + 1]
        host_starts = host["query_start_loc"][: requests + 1]
        if self._requests.groups[at].is_mamba:
            blocks = device["blocks", at].view(self._max_requests, -1)[:requests]
            return MambaMetadata(starts, blocks, host_starts)
        lengths = "encoder_lens" if self._requests.groups[at].is_cross else "seq_lens"
        return AttentionMetadata(
            slot_mapping=device["slots", at][:padded_tokens],
            query_start_loc=starts,
            seq_lens=device[lengths][:requests],
            block_table=device["block_table", at].view(self._max_requests, -1)[:requests],
            query_start_loc_np=host_starts,
            seq_lens_np=host[lengths][:requests],
            decode_query_len=self.extras.decode_query_len,
            sync_seq_lens=self.sync_seq_lens,
            lookaheads=device["lookaheads"][:padded_tokens] if self.extras.lookaheads else None,
            lookaheads_np=host["lookaheads"][:padded_tokens] if self.extras.lookaheads else None,
        )

    def for_sampler(self, count: int) -> list[Tensor]:
        """The sampler's inputs: the step's tokens to sample from, the index in `token_ids` at which
        each result is stored, and each sample's random draw.
        """
        if count not in self._sampler_views:
            names = "sampled_tokens", "sampled_targets", "draws"
            self._sampler_views[count] = [self._device[name][:count] for name in names]
        return self._sampler_views[count]

    def _put(
        self, name: object, values: np.ndarray, padded: int = 0, padding: int | np.ndarray = 0
    ) -> None:
        buffer = self._host[name]
        count = len(values)
        buffer[:count] = values
        if padded > count:
            buffer[count:padded] = padding


def _by_axis(batch: InputBatch, positions: np.ndarray, axes: int) -> np.ndarray:
    """The M-RoPE positions, [tokens, axes]. The axes differ only within images and videos."""
    shifts = np.array([request.rope_shift for request in batch.requests], dtype=np.int64)
    shifted = positions + shifts.repeat(np.diff(batch.query_start_loc))
    result = np.repeat(shifted[:, None], axes, 1)
    for at, request in enumerate(batch.requests):
        if request.rope_positions is not None and request.num_computed_tokens < request.prefill_len:
            given = request.rope_positions[:, request.num_computed_tokens : batch.seq_lens[at]].T
            result[batch.query_start_loc[at] :][: len(given)] = given
    return result
