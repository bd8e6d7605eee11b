"""Running the model on a staged batch: by replaying a graph of the next size up, or eagerly."""

from bisect import bisect_left
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger

from vllm_cann.errors import LaunchError
from vllm_cann.layers.attention import AttentionMetadata
from vllm_cann.ops import Backend, Graph, NotRecordableError
from vllm_cann.worker.inputs import InputBuffers, ModelInputs
from vllm_cann.worker.requests import Batch

logger = init_logger("vllm.cann")


@dataclass(frozen=True)
class Route:
    """How a step runs. `mode` is NONE for eager, FULL, or PIECEWISE to pause at attention."""

    mode: CUDAGraphMode
    tokens: int  # with padding


class GraphedModel:
    def __init__(
        self, config: VllmConfig, ops: Backend, model: nn.Module, buffers: InputBuffers
    ) -> None:
        self._config, self._ops, self._model, self._buffers = config, ops, model, buffers
        self._routes: dict[bool, list[Route]] = {True: [], False: []}  # by `Batch.is_decode`
        self._inputs: dict[Route, ModelInputs] = {}
        self.graphs: dict[Route, Graph] = {}
        self.steps: Counter[Route] = Counter()  # replays; eager steps count under 0 tokens

    def capture(self) -> None:
        """Call with an empty batch staged, so that nothing is written to the cache."""
        compilation = self._config.compilation_config
        mode = compilation.cudagraph_mode
        decode = _routes(mode.decode_mode(), compilation.decode_cudagraph_capture_request_sizes)
        mixed = _routes(mode.mixed_mode(), compilation.prefill_cudagraph_capture_token_sizes)
        self._check_positions()  # also warms up: what a model sets up lazily must not be recorded
        try:
            # The largest first, so that the others fit in its memory.
            for route in sorted({*decode, *mixed}, key=lambda route: -route.tokens):
                self._inputs[route] = inputs = self._buffers.for_model(route.tokens)
                with self._context(route, inputs, pause=route.mode == CUDAGraphMode.PIECEWISE):
                    self.graphs[route] = self._ops.capture(partial(self._forward, inputs))
        except NotRecordableError as reason:
            logger.warning("This model runs eagerly, and slower, because %s.", reason)
            self.graphs.clear()
        else:
            self._routes = {True: decode, False: mixed}
        self.steps.clear()

    def route(self, batch: Batch) -> Route:
        routes = self._routes[batch.is_decode]
        at = bisect_left(routes, batch.token_count, key=lambda route: route.tokens)
        return routes[at] if at < len(routes) else Route(CUDAGraphMode.NONE, batch.token_count)

    def run(self, route: Route) -> Tensor:
        """The hidden states, padding included, valid until the next run."""
        self.steps[route if route.mode else Route(route.mode, 0)] += 1
        if route.mode == CUDAGraphMode.FULL:
            return self.graphs[route].replay()
        inputs = self._inputs.get(route) or self._buffers.for_model(route.tokens)
        with self._context(route, inputs):
            return self.graphs[route].replay() if route.mode else self._forward(inputs)

    def _check_positions(self) -> None:
        """vLLM may allow a length beyond the model's table of positions, and the first request to
        get there would stop the engine."""

        def lacks(position: int) -> bool:
            self._buffers.for_model(1).positions.fill_(position)
            try:
                self.run(Route(CUDAGraphMode.NONE, 1))
            except IndexError:
                if position == 0:  # so something else is at fault
                    raise
                return True
            return False

        length = self._config.model_config.max_model_len
        if lacks(length - 1):
            limit = bisect_left(range(length), True, key=lacks)
            raise LaunchError(
                f"The model can encode {limit} positions, and requests may have {length} tokens. "
                f"Set --max-model-len {limit}."
            )

    def _forward(self, inputs: ModelInputs) -> Tensor:
        hidden: Tensor = self._model(input_ids=inputs.token_ids, positions=inputs.positions)
        return hidden

    def _context(
        self, route: Route, inputs: ModelInputs, pause: bool = False
    ) -> AbstractContextManager[None]:
        metadata = AttentionMetadata(inputs.attention, pause)
        return set_forward_context(
            metadata, self._config, route.tokens, cudagraph_runtime_mode=route.mode
        )


def _routes(mode: CUDAGraphMode, sizes: list[int] | None) -> list[Route]:
    return [Route(mode, size) for size in sorted(sizes or ())] if mode else []
