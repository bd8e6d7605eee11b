"""Running the model on a staged batch: by replaying a graph of the next size up, or eagerly."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, get_forward_context, set_forward_context
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionType

from vllm_cann.distributed.dbo import run_ubatches
from vllm_cann.distributed.dp_sync import KEY, DPSyncState, ForwardMetadata, ForwardMetadataBuilder
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.errors import LaunchError
from vllm_cann.layers.attention import CannAttentionMetadata, CannMambaMetadata, EncoderMetadata
from vllm_cann.model_runner.capture_sizes import BatchExecutionDescriptor, CaptureSizes
from vllm_cann.model_runner.input_buffers import InputBuffers, ModelInputs
from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.ops import Backend, Graph, MambaMetadata, NotRecordableError

logger = init_logger("vllm.cann")


class GraphManager:
    def __init__(
        self,
        layout: ParallelState,
        ops: Backend,
        forward: Callable[[dict[str, Any], int], Tensor],
        buffers: Sequence[InputBuffers],
        is_drafter: bool = False,
    ) -> None:
        """`forward` takes the model's arguments, and where their tokens start in the step.
        `buffers` are for the batch, and with dual-batch overlap for its halves too."""
        self._config, self._ops, self._call = layout.config, ops, forward
        self._name = "drafter" if is_drafter else "model"
        self.buffers, *self._half_buffers = buffers
        self.buffers.stage(InputBatch.empty(), len(self.buffers.token_ids))
        self.metadata_builder, *self._half_planners = (
            ForwardMetadataBuilder(layout, not is_drafter) for _ in buffers
        )
        self._encoder_layers = [
            name
            for name, layer in self._config.compilation_config.static_forward_context.items()
            if getattr(layer, "attn_type", None) == AttentionType.ENCODER_ONLY
        ]
        self._routes = CaptureSizes([], [])
        self._inputs: dict[BatchExecutionDescriptor, ModelInputs] = {}
        self.graphs: dict[BatchExecutionDescriptor, Graph] = {}
        self.steps: Counter[BatchExecutionDescriptor] = (
            Counter()
        )  # replays; eager steps count under 0 tokens
        self.overlapped_steps = 0

    def capture(self, routes: CaptureSizes) -> None:
        """It stages empty batches, so that no request's blocks are written."""
        self.check_positions()  # also warms up: what a model sets up lazily must not be recorded
        try:
            # The largest first, so that the others fit in its memory.
            for route in sorted(
                routes.distinct, key=lambda r: (-r.tokens, r.mode.value, -r.has_lora)
            ):
                self.buffers.stage(InputBatch.empty(), route.tokens, width=self._width(route))
                inputs = self.buffers.for_model(route.tokens, self._width(route))
                self._inputs[route] = inputs
                this = self.metadata_builder.plan(route.tokens, route.tokens, route.tokens, True)
                with self._context(route, inputs, this, route.mode == CUDAGraphMode.PIECEWISE):
                    self.graphs[route] = self._ops.capture(partial(self._forward, inputs))
        except NotRecordableError as reason:
            logger.warning("This %s runs eagerly, and slower, because %s.", self._name, reason)
            self.graphs.clear()
        else:
            self._routes = routes
        self.steps.clear()

    def stage(
        self,
        batch: InputBatch,
        dp_state: DPSyncState,
        has_lora: bool = False,
        draws: np.ndarray | None = None,
    ) -> BatchExecutionDescriptor:
        route = self._route(batch.num_tokens, dp_state, has_lora)
        self.buffers.stage(batch, route.tokens, draws, self._width(route))
        return route

    def _width(self, route: BatchExecutionDescriptor) -> int:
        """The tokens that each request must have, or 1 if the route asks for nothing more."""
        is_uniform = route.mode == CUDAGraphMode.FULL and not self._ops.graphs_are_ragged
        return self.buffers.extras.decode_query_len if is_uniform else 1

    def _route(
        self, tokens: int, dp_state: DPSyncState, has_lora: bool
    ) -> BatchExecutionDescriptor:
        """All DP ranks replay graphs of one size, or else each runs its own tokens eagerly."""
        routes = self._routes.mixed if dp_state.has_prefill else self._routes.decode
        at = bisect_left(routes, dp_state.tokens, key=lambda route: route.tokens)
        if at == len(routes) or not dp_state.is_unsplit:
            return BatchExecutionDescriptor(CUDAGraphMode.NONE, max(1, tokens), has_lora)
        return BatchExecutionDescriptor(
            routes[at].mode, routes[at].tokens, has_lora or self._routes.variants[0]
        )

    def run(self, route: BatchExecutionDescriptor, real: int = 1, most_tokens: int = 1) -> Tensor:
        """The hidden states, padding included, valid until the next run."""
        self.steps[route if route.mode else BatchExecutionDescriptor(route.mode, 0)] += 1
        most_tokens = max(most_tokens, route.tokens)
        this = self.metadata_builder.plan(real, route.tokens, most_tokens, bool(route.mode))
        if route.mode == CUDAGraphMode.FULL:
            return self.graphs[route].replay()
        inputs = self._inputs.get(route) or self.buffers.for_model(route.tokens)
        with self._context(route, inputs, this):
            return self.graphs[route].replay() if route.mode else self._forward(inputs)

    def run_ubatches(self, halves: Sequence[InputBatch], dp_state: DPSyncState) -> Tensor:
        self.overlapped_steps += 1
        self.buffers.sync_seq_lens()  # the halves are staged from the host
        turns, first_token, longest = (
            [],
            0,
            (dp_state.first_ubatch_tokens, dp_state.second_ubatch_tokens),
        )
        for half, buffers, planner, most in zip(
            halves, self._half_buffers, self._half_planners, longest, strict=True
        ):
            buffers.stage(half, tokens := half.num_tokens)
            inputs, this = buffers.for_model(tokens), planner.plan(tokens, tokens, most, False)
            with self._context(BatchExecutionDescriptor(CUDAGraphMode.NONE, tokens), inputs, this):
                turns.append((get_forward_context(), partial(self._forward, inputs, first_token)))
            first_token += tokens
        with self._ops.forward_pass():
            return torch.cat(run_ubatches(turns))

    def check_positions(self) -> None:
        """vLLM may allow a length beyond the model's table of positions, and the first request to
        get there would stop the engine."""

        def lacks(position: int) -> bool:
            positions: Any = self.buffers.for_model(1).arguments["positions"]
            positions.fill_(position)
            try:
                with self._ops.checking_indices():
                    self.run(BatchExecutionDescriptor(CUDAGraphMode.NONE, 1))
            except IndexError:
                if position == 0:  # so something else is at fault
                    raise
                return True
            return False

        length = self.buffers.extras.positions or self._config.model_config.max_model_len
        if lacks(length - 1):
            limit = bisect_left(range(length), True, key=lacks)
            raise LaunchError(
                f"The {self._name} can encode {limit} positions, and requests may have {length} "
                f"tokens. Set --max-model-len {limit}."
            )

    def _forward(self, inputs: ModelInputs, first_token: int = 0) -> Tensor:
        return self._call(inputs.arguments, first_token)

    @contextmanager
    def _context(
        self,
        route: BatchExecutionDescriptor,
        inputs: ModelInputs,
        this: ForwardMetadata,
        pause: bool = False,
    ) -> Iterator[None]:
        config, encoding = self._config, EncoderMetadata(inputs.query_start_loc_np, pause)
        metadata: dict[str, object] = dict.fromkeys(self._encoder_layers, encoding)
        for layer, batch in inputs.batches.items():
            if isinstance(batch, MambaMetadata):
                metadata[layer] = CannMambaMetadata(batch, pause)
            else:
                metadata[layer] = CannAttentionMetadata(batch, pause)
        kind = BatchDescriptor(route.tokens, num_active_loras=route.has_lora)
        # Without these vLLM would ask the DP ranks again. Only its own kernels read them.
        ranks = config.parallel_config.data_parallel_size
        counts = torch.full((ranks,), route.tokens, device="cpu") if ranks > 1 else None
        with (
            set_forward_context(metadata, config, route.tokens, counts, route.mode, kind),
            self._ops.forward_pass(),
        ):
            get_forward_context().additional_kwargs[KEY] = this
            yield
