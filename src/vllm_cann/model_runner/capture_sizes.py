"""Choosing the batch sizes for which graphs are captured."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm.config import CUDAGraphMode, VllmConfig

from vllm_cann.config.ascend import TorchairOptions
from vllm_cann.config.expert_placement import expert_ranks
from vllm_cann.config.hccl import uses_aiv
from vllm_cann.config.parallel import ParallelOptions
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip
from vllm_cann.model_runner.sample.sampler import MAX_GRAPHS as MAX_SAMPLER_GRAPHS

# torch_npu records one event before a collective, one after it, and one for its future.
EVENTS_PER_COLLECTIVE = 3
# These are left for torch_npu's pools, for eager work and for CANN.
_SPARE_STREAMS = 120
_SPARE_EVENTS = 33
# Where events are scarce, the model's graphs need them more than the sampler's.
MAX_SAMPLER_GRAPHS_WITH_EVENTS = 16


@dataclass(frozen=True)
class BatchExecutionDescriptor:
    """How a step runs: eagerly (mode NONE), as one graph (FULL), or in pieces (PIECEWISE).

    A piecewise graph has a graph break at each attention layer: that layer runs eagerly between two
    captured pieces.
    """

    mode: CUDAGraphMode
    tokens: int  # including padding
    has_lora: bool = False  # whether the LoRA matmuls run


@dataclass(frozen=True)
class CaptureSizes:
    """The graphs to capture for decode and for mixed batches, each list in ascending size."""

    decode: list[BatchExecutionDescriptor]
    mixed: list[BatchExecutionDescriptor]
    variants: tuple[bool, ...] = (False,)  # every size is captured once for each `has_lora` here
    # Batch size -> number of graph breaks that MoE all-to-all adds.
    moe_graph_breaks: Mapping[int, int] = field(default_factory=dict)
    # Decode batch size -> number of requests, which is the size of a draft model's later passes.
    requests: Mapping[int, int] = field(default_factory=dict)
    drafter_layers: int = 0  # the draft model's attention layers, if it has graphs too
    # The events that a graph of the model holds, and one of the draft model. 0 if not counted.
    graph_events: int = 0
    drafter_events: int = 0

    @classmethod
    def configured(
        cls, config: VllmConfig, decode_sizes: list[int] | None = None, is_ragged: bool = True
    ) -> "CaptureSizes":
        """Read the sizes from the compilation config.

        `decode_sizes` counts requests, not tokens.
        """
        compilation = config.compilation_config
        limit = config.scheduler_config.max_num_batched_tokens

        def descs(mode: CUDAGraphMode, sizes: list[int] | None) -> list[BatchExecutionDescriptor]:
            return [
                BatchExecutionDescriptor(mode, n)
                for n in sorted({min(n, limit) for n in sizes or ()})
                if mode
            ]

        mode = compilation.cudagraph_mode
        decode_sizes = decode_sizes or compilation.decode_cudagraph_capture_request_sizes
        mixed = descs(mode.mixed_mode(), compilation.prefill_cudagraph_capture_token_sizes)
        with_lora = (False, True) if compilation.cudagraph_specialize_lora else (True,)
        variants = with_lora if config.lora_config else (False,)
        if config.model_config.runner_type == "pooling":  # a pooling model never decodes
            return cls(mixed, mixed, variants)
        requests = _requests_by_tokens(decode_sizes or [], config, is_ragged)
        return cls(descs(mode.decode_mode(), [*requests]), mixed, variants, requests=requests)

    def of_single_tokens(self) -> "CaptureSizes":
        """The decode graphs for the same numbers of requests, with one token per request."""
        descs = {replace(desc, tokens=self.requests[desc.tokens]) for desc in self.decode}
        return CaptureSizes(sorted(descs, key=lambda desc: desc.tokens), [])

    @property
    def distinct(self) -> set[BatchExecutionDescriptor]:
        return {replace(r, has_lora=v) for r in self.decode + self.mixed for v in self.variants}

    def streams(self, layers: int) -> int:
        """The number of device streams that these graphs need: one for each captured piece."""
        target_streams = sum(1 + self._graph_breaks(desc, layers) for desc in self.distinct)
        if not (draft_layers := self.drafter_layers):
            return target_streams
        return target_streams + sum(
            1 + min(2 * draft_layers, self._graph_breaks(desc, draft_layers))
            for desc in self._drafter_graphs
        )

    @property
    def events(self) -> int:
        """The number of device events that these graphs hold."""
        target_events = len(self.distinct) * self.graph_events
        return target_events + len(self._drafter_graphs) * self.drafter_events

    @property
    def _drafter_graphs(self) -> list[BatchExecutionDescriptor]:
        """A draft model captures the same sizes, and the decode sizes again for later passes."""
        return [*{*self.decode, *self.mixed}, *self.decode]

    def _graph_breaks(self, desc: BatchExecutionDescriptor, layers: int) -> int:
        at_attention = layers if desc.mode == CUDAGraphMode.PIECEWISE else 0
        return at_attention + self.moe_graph_breaks.get(desc.tokens, 0)

    def within_budget(self, layers: int, budget: int) -> "CaptureSizes":
        """Drop sizes until the graphs need at most `budget` streams.

        Sizes with graph breaks are dropped first. The remaining sizes are evenly spaced and include
        the largest.
        """
        unbroken = [desc for desc in self.decode if not self._graph_breaks(desc, layers)]
        broken = [desc for desc in self.decode if desc not in unbroken]
        kept = self
        kept_unbroken = len(unbroken)
        kept_broken = len(broken)
        mixed = len(self.mixed)
        while kept.streams(layers) > budget:
            if mixed > 1 and mixed >= kept_broken:
                mixed -= 1
            elif kept_broken > 1:
                kept_broken -= 1
            elif kept_unbroken > 1:
                kept_unbroken -= 1
            else:
                raise LaunchError(
                    f"Piecewise graphs of {layers} layers need more than {budget} streams. "
                    """Use --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}'."""
                )
            decode = _evenly_spaced(unbroken, kept_unbroken) + _evenly_spaced(broken, kept_broken)
            kept = replace(self, decode=decode, mixed=_evenly_spaced(self.mixed, mixed))
        return kept

    def within_events(self, budget: int) -> "CaptureSizes":
        """Drop graphs until the rest hold at most `budget` events. None may be left.

        Mixed sizes go first, and the graphs without LoRA go before the last decode size.
        """
        mixed = range(len(self.mixed), -1, -1)
        decode = range(len(self.decode), 0, -1)
        candidates = [replace(self, mixed=_evenly_spaced(self.mixed, count)) for count in mixed]
        for count in decode:
            kept = _evenly_spaced(self.decode, count)
            # A pooling model has the same graphs in both lists.
            candidates.append(replace(self, decode=kept, mixed=kept * (self.mixed == self.decode)))
        candidates.append(replace(candidates[-1], variants=self.variants[-1:]))
        fitting = (sizes for sizes in candidates if sizes.events <= budget)
        return next(fitting, replace(self, decode=[], mixed=[]))


def event_budget(config: VllmConfig, chip: Chip) -> int | None:
    """How many events the model's graphs may hold, or None if there is no limit."""
    if chip.graph_events is None:
        return None
    # Under TP a sampler graph gathers the logits. The profile run's graph stays too, and a new
    # graph is captured before the oldest is dropped.
    has_tp = config.parallel_config.tensor_parallel_size > 1
    gathers = (MAX_SAMPLER_GRAPHS_WITH_EVENTS + 2) * has_tp
    return chip.graph_events - _SPARE_EVENTS - gathers * EVENTS_PER_COLLECTIVE


def stream_budget(config: VllmConfig, chip: Chip) -> int:
    """How many graph pieces fit in the device's streams.

    A piece takes extra streams for each communication group that it uses.
    """
    parallel = config.parallel_config
    options = ParallelOptions.of(config)
    groups = (parallel.tensor_parallel_size > 1) + (parallel.data_parallel_size > 1)
    others = options.multistream_overlap_shared_expert + bool(options.finegrained_tp_config.sizes)
    streams = chip.streams - MAX_SAMPLER_GRAPHS - _SPARE_STREAMS
    if uses_aiv(chip):
        return streams // (1 + groups + (expert_ranks(config) > 1) + others)
    return (streams - 40 * groups) // (1 + 2 * groups + others)


def ascend_decode_sizes(config: VllmConfig, torchair: TorchairOptions) -> list[int]:
    """The request counts that get a decode graph on Ascend.

    `max_num_seqs` is always included, because an eager step is far slower on Ascend.
    """
    limit = config.scheduler_config.max_num_seqs
    if not torchair.enabled:
        sizes = config.compilation_config.decode_cudagraph_capture_request_sizes or []
    elif torchair.graph_batch_sizes_init:
        sizes = [2**power for power in range(2, limit.bit_length())]
    else:
        sizes = list(torchair.graph_batch_sizes or [1])
    return [size for size in sizes if size < limit] + [limit]


def _requests_by_tokens(sizes: list[int], config: VllmConfig, is_ragged: bool) -> dict[int, int]:
    """Map the token count of each decode graph to the most requests that it serves."""
    query_len = 1 + config.num_speculative_tokens
    limit = config.scheduler_config.max_num_batched_tokens
    if not is_ragged:
        return {n * query_len: n for n in (min(size, limit // query_len) for size in sizes) if n}
    top = max(sizes, default=0)
    # A request may have any number of draft tokens, so keep the small sizes closely spaced.
    tokens = {
        *sizes,
        *range(2, query_len * bool(sizes)),
        *(n * query_len for n in sizes if n * query_len > top),
    }
    return {min(n, limit): min(n, limit, top) for n in tokens}


def _evenly_spaced(
    descs: list[BatchExecutionDescriptor], count: int
) -> list[BatchExecutionDescriptor]:
    if count <= 1:
        return descs[-1:] * count
    return [descs[round(at * (len(descs) - 1) / (count - 1))] for at in range(count)]
