"""What all speculators with a draft model have in common: two kinds of forward pass."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_cann.config.rope import draft_long_rope_threshold
from vllm_cann.config.spec_decode import draft_max_positions
from vllm_cann.distributed.finegrained_tp import FineGrainedTPLMHead
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.model_runner.graphs import GraphManager
from vllm_cann.model_runner.input_buffers import ExtraInputs, InputBuffers
from vllm_cann.model_runner.request_state import RequestState
from vllm_cann.model_runner.spec_decode.speculator import Speculator
from vllm_cann.model_runner.spec_decode.state import SpecDecodeState
from vllm_cann.ops import Backend


class ModelSpeculator(Speculator):
    """A speculator that drafts greedily with a model.

    Its first pass runs over the step's tokens, and fills the drafter's KV cache. Its later passes
    run past each request's newest token. The two kinds have separate graphs.
    """

    graph_manager: GraphManager
    decode_graph_manager: GraphManager
    _first_states: Tensor

    def __init__(
        self,
        parallel_state: ParallelState,
        ops: Backend,
        model: Any,
        requests: RequestState,
        spec_state: SpecDecodeState,
    ) -> None:
        self._parallel_state = parallel_state
        self._ops = ops
        self._model = model
        self._requests = requests
        self._spec_state = spec_state
        config = parallel_state.config
        self._has_peers = parallel_state.dp.size > 1
        options: Any = config.speculative_config
        self._options = options
        self._max_length = config.model_config.max_model_len
        self._uses_target_states = options.uses_target_hidden_states
        self._target_size = config.model_config.get_hidden_size()
        self._size = options.draft_model_config.get_hidden_size()
        self._sharded_lm_heads = [
            part for part in model.modules() if isinstance(part, FineGrainedTPLMHead)
        ]
        self._extras = ExtraInputs(
            positions=draft_max_positions(config),
            long_rope_threshold=draft_long_rope_threshold(config),
        )

    def _build_pass(
        self, tokens: int, extras: ExtraInputs, reads_states: bool
    ) -> tuple[GraphManager, Tensor]:
        """A kind of pass, and the buffer of the hidden states that it reads."""
        dtype = self._options.draft_model_config.dtype
        states = torch.zeros(
            tokens * reads_states, self._size, dtype=dtype, device=self._ops.device
        )
        buffers = [InputBuffers(self._ops, self._requests, tokens, extras)]
        forward = partial(self._forward, states)
        manager = GraphManager(self._parallel_state, self._ops, forward, buffers, is_drafter=True)
        return manager, states

    def capture(self, sizes: CaptureSizes) -> int:
        sizes = replace(
            CaptureSizes([], []) if self._options.enforce_eager else sizes, variants=(False,)
        )
        self.graph_manager.capture(sizes)
        if later_sizes := self._later_sizes(sizes):
            self.decode_graph_manager.capture(later_sizes)
        return len(self.graph_manager.graphs) + len(self.decode_graph_manager.graphs)

    def observe(self, output: Tensor) -> Tensor:
        if not self._uses_target_states:
            return output
        unrotated = self._model.rotations.target_states
        if self._options.uses_aux_hidden_states:
            output, others = (x.contiguous() for x in output.tensor_split([self._target_size], 1))
            states = self._model.combine_hidden_states(unrotated(others))
        else:
            states = unrotated(output)
        self._first_states[: len(states)].copy_(states)
        return output

    @abstractmethod
    def _later_sizes(self, sizes: CaptureSizes) -> CaptureSizes | None:
        """The graphs of the later passes, given the target's. None if no such pass ever runs."""

    @abstractmethod
    def _forward(self, states: Tensor, arguments: dict[str, Any], first_token: int) -> Tensor:
        """Run the draft model in the pass that owns `states`."""

    def _head_input(self, hidden: Tensor, most_rows: int) -> Tensor:
        """Prepare a call of the LM head. `most_rows` is the maximum over the DP ranks."""
        for head in self._sharded_lm_heads:
            head.rows = most_rows
        result: Tensor = self._model.rotations.head_input(hidden.contiguous())
        return result
