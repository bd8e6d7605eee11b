"""Which batch sizes get a graph."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm.config import CUDAGraphMode, VllmConfig

from vllm_cann.config.ascend import TorchairOptions
from vllm_cann.config.expert_placement import expert_ranks
from vllm_cann.config.parallel import ParallelOptions
from vllm_cann.errors import LaunchError

# Of a device's 2,048. The rest are for the sampler's graphs, torch_npu's pool and CANN itself.
STREAM_BUDGET = 1800


@dataclass(frozen=True)
class BatchExecutionDescriptor:
    """How a step runs. `mode` is NONE for eager, FULL, or PIECEWISE to pause at attention."""

    mode: CUDAGraphMode
    tokens: int  # with padding
    has_lora: bool = False  # with LoRA's products


@dataclass(frozen=True)
class CaptureSizes:
    """Each in rising order of size."""

    decode: list[BatchExecutionDescriptor]
    mixed: list[BatchExecutionDescriptor]
    variants: tuple[bool, ...] = (False,)  # each is captured with these values of `has_lora`
    exchanges: Mapping[int, int] = field(default_factory=dict)  # by size: all-to-all's pauses
    requests: Mapping[int, int] = field(
        default_factory=dict
    )  # by size: of a drafter's later passes
    drafter_layers: int = 0  # if a drafter has graphs too

    @classmethod
    def configured(
        cls, config: VllmConfig, decode_sizes: list[int] | None = None, is_ragged: bool = True
    ) -> "CaptureSizes":
        """`decode_sizes` count requests."""
        compilation = config.compilation_config
        most = config.scheduler_config.max_num_batched_tokens

        def routes(mode: CUDAGraphMode, sizes: list[int] | None) -> list[BatchExecutionDescriptor]:
            return [
                BatchExecutionDescriptor(mode, n)
                for n in sorted({min(n, most) for n in sizes or ()})
                if mode
            ]

        mode = compilation.cudagraph_mode
        decode_sizes = decode_sizes or compilation.decode_cudagraph_capture_request_sizes
        mixed = routes(mode.mixed_mode(), compilation.prefill_cudagraph_capture_token_sizes)
        with_lora = (False, True) if compilation.cudagraph_specialize_lora else (True,)
        variants = with_lora if config.lora_config else (False,)
        if config.model_config.runner_type == "pooling":  # it has only prompts
            return cls(mixed, mixed, variants)
        requests = _requests_by_tokens(decode_sizes or [], config, is_ragged)
        return cls(routes(mode.decode_mode(), [*requests]), mixed, variants, requests=requests)

    def of_single_tokens(self) -> "CaptureSizes":
        """For as many requests as the decode routes take, with one token each."""
        routes = {replace(route, tokens=self.requests[route.tokens]) for route in self.decode}
        return CaptureSizes(sorted(routes, key=lambda route: route.tokens), [])

    @property
    def distinct(self) -> set[BatchExecutionDescriptor]:
        return {replace(r, has_lora=v) for r in self.decode + self.mixed for v in self.variants}

    def streams(self, layers: int) -> int:
        """Each captured piece takes one."""
        own = sum(1 + self._pauses(route, layers) for route in self.distinct)
        if not (drafter := self.drafter_layers):
            return own
        # A drafter has graphs of the same sizes, and of those for decoding a second set.
        passes = [*{*self.decode, *self.mixed}, *self.decode]
        return own + sum(1 + min(2 * drafter, self._pauses(route, drafter)) for route in passes)

    def _pauses(self, route: BatchExecutionDescriptor, layers: int) -> int:
        at_attention = layers if route.mode == CUDAGraphMode.PIECEWISE else 0
        return at_attention + self.exchanges.get(route.tokens, 0)

    def within_budget(self, layers: int, budget: int = STREAM_BUDGET) -> "CaptureSizes":
        """Thinned evenly, the sizes that pause first. The largest sizes stay."""
        whole = [route for route in self.decode if not self._pauses(route, layers)]
        paused = [route for route in self.decode if route not in whole]
        routes, kept_whole, kept_paused, mixed = self, len(whole), len(paused), len(self.mixed)
        while routes.streams(layers) > budget:
            if mixed > 1 and mixed >= kept_paused:
                mixed -= 1
            elif kept_paused > 1:
                kept_paused -= 1
            elif kept_whole > 1:
                kept_whole -= 1
            else:
                raise LaunchError(
                    f"Piecewise graphs of {layers} layers need more than {budget} streams. "
                    """Use --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}'."""
                )
            decode = _evenly(whole, kept_whole) + _evenly(paused, kept_paused)
            routes = replace(self, decode=decode, mixed=_evenly(self.mixed, mixed))
        return routes


def stream_budget(config: VllmConfig) -> int:
    """For the pieces themselves. Each takes more streams for the groups that it talks to."""
    parallel, options = config.parallel_config, ParallelOptions.of(config)
    groups = (parallel.tensor_parallel_size > 1) + (parallel.data_parallel_size > 1)
    others = options.multistream_overlap_shared_expert + bool(options.finegrained_tp_config.sizes)
    if os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV":
        return STREAM_BUDGET // (1 + groups + (expert_ranks(config) > 1) + others)
    return (STREAM_BUDGET - 40 * groups) // (1 + 2 * groups + others)


def ascend_decode_sizes(config: VllmConfig, torchair: TorchairOptions) -> list[int]:
    """An eager step is so much slower there that the full batch always gets a graph."""
    most = config.scheduler_config.max_num_seqs
    if not torchair.enabled:
        sizes = config.compilation_config.decode_cudagraph_capture_request_sizes or []
    elif torchair.graph_batch_sizes_init:
        sizes = [2**power for power in range(2, most.bit_length())]
    else:
        sizes = list(torchair.graph_batch_sizes or [1])
    return [size for size in sizes if size < most] + [most]


def _requests_by_tokens(sizes: list[int], config: VllmConfig, is_ragged: bool) -> dict[int, int]:
    """The sizes of decode graphs, each with the most requests that it is meant for."""
    width, most = 1 + config.num_speculative_tokens, config.scheduler_config.max_num_batched_tokens
    if not is_ragged:
        return {n * width: n for n in (min(size, most // width) for size in sizes) if n}
    top = max(sizes, default=0)
    # Requests may have any number of drafts, so small sizes keep their fine steps.
    tokens = {
        *sizes,
        *range(2, width * bool(sizes)),
        *(n * width for n in sizes if n * width > top),
    }
    return {min(n, most): min(n, most, top) for n in tokens}


def _evenly(routes: list[BatchExecutionDescriptor], count: int) -> list[BatchExecutionDescriptor]:
    if count <= 1:
        return routes[-1:]
    return [routes[round(at * (len(routes) - 1) / (count - 1))] for at in range(count)]
