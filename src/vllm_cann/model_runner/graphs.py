"""Running the model on a staged batch, by replaying the smallest graph that fits, or eagerly."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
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
    """The captured graphs of one model, and the choice between replay and eager execution."""

    def __init__(
        self,
        parallel_state: ParallelState,
        ops: Backend,
        forward: Callable[[dict[str, Any], int], Tensor],
        buffers: Sequence[InputBuffers],
        is_drafter: bool = False,
    ) -> None:
        """`forward` takes the model's arguments and the index of their first token in the step.

        `buffers` has one entry for the whole batch, then one for each ubatch under dual-batch
        overlap.
        """
        self._config = parallel_state.config
        self._ops = ops
        self._model_forward = forward
        self._name = "drafter" if is_drafter else "model"
        self.buffers, *self._ubatch_buffers = buffers
        self.buffers.stage(InputBatch.empty(), len(self.buffers.token_ids))
        self.metadata_builder, *self._ubatch_builders = (
            ForwardMetadataBuilder(parallel_state, not is_drafter) for _ in buffers
        )
        self._encoder_layers = [
            name
            for name, layer in self._config.compilation_config.static_forward_context.items()
            if getattr(layer, "attn_type", None) == AttentionType.ENCODER_ONLY
        ]
        self._capture_sizes = CaptureSizes([], [])
        self._inputs: dict[BatchExecutionDescriptor, ModelInputs] = {}
        self.graphs: dict[BatchExecutionDescriptor, Graph] = {}
        # Step counts by graph. Eager steps are counted under a descriptor with 0 tokens.
        self.steps: Counter[BatchExecutionDescriptor] = Counter()
        self.overlapped_steps = 0

    def capture(self, sizes: CaptureSizes) -> None:
        """Capture a graph for each size.

        The batches are empty, so no request's blocks are written.
        """
        # This also warms the model up, so that its lazy initialization is not captured.
        self.check_positions()
        try:
            # Capture the largest first, so that the others reuse its memory.
            for desc in sorted(
                sizes.distinct, key=lambda r: (-r.tokens, r.mode.value, -r.has_lora)
            ):
                self.buffers.stage(
                    InputBatch.empty(), desc.tokens, width=self._uniform_query_len(desc)
                )
                inputs = self.buffers.for_model(desc.tokens, self._uniform_query_len(desc))
                self._inputs[desc] = inputs
                forward_metadata = self.metadata_builder.plan(
                    desc.tokens, desc.tokens, desc.tokens, True
                )
                with self._context(
                    desc, inputs, forward_metadata, desc.mode == CUDAGraphMode.PIECEWISE
                ):
                    self.graphs[desc] = self._ops.capture(partial(self._forward, inputs))
        except NotRecordableError as reason:
            logger.warning("This %s runs eagerly, and slower, because %s.", self._name, reason)
            self.graphs.clear()
        else:
            self._capture_sizes = sizes
        self.steps.clear()

    @torch.inference_mode()
    def count_collectives(self, tokens: int) -> int:
        """Run an empty batch of this size eagerly, and return how many collectives it calls."""
        self.buffers.stage(InputBatch.empty(), tokens)
        counter = _CollectiveCounter()
        with counter:
            self.run(BatchExecutionDescriptor(CUDAGraphMode.NONE, tokens))
        return counter.count

    def stage(
        self,
        batch: InputBatch,
        dp_state: DPSyncState,
        has_lora: bool = False,
        draws: np.ndarray | None = None,
    ) -> BatchExecutionDescriptor:
        """Choose the graph for `batch`, and upload its inputs padded to that graph's size."""
        desc = self._dispatch(batch.num_tokens, dp_state, has_lora)
        self.buffers.stage(batch, desc.tokens, draws, self._uniform_query_len(desc))
        return desc

    def _uniform_query_len(self, desc: BatchExecutionDescriptor) -> int:
        """The tokens that the graph requires of every request, or 1 if any number will do."""
        is_uniform = desc.mode == CUDAGraphMode.FULL and not self._ops.graphs_are_ragged
        return self.buffers.extras.decode_query_len if is_uniform else 1

    def _dispatch(
        self, tokens: int, dp_state: DPSyncState, has_lora: bool
    ) -> BatchExecutionDescriptor:
        """Choose the smallest graph that fits every DP rank.

        If none does, all ranks run eagerly. HCCL needs all ranks to replay the same capture, so
        they all take the graph with LoRA if one of them does.
        """
        sizes = self._capture_sizes.mixed if dp_state.has_prefill else self._capture_sizes.decode
        at = bisect_left(sizes, dp_state.tokens, key=lambda desc: desc.tokens)
        if at == len(sizes) or not dp_state.is_unsplit:
            return BatchExecutionDescriptor(CUDAGraphMode.NONE, max(1, tokens), has_lora)
        has_lora = has_lora or bool(dp_state.has_lora) or self._capture_sizes.variants[0]
        return BatchExecutionDescriptor(sizes[at].mode, sizes[at].tokens, has_lora)

    def run(
        self, desc: BatchExecutionDescriptor, num_real_tokens: int = 1, max_tokens: int = 1
    ) -> Tensor:
        """Run the staged batch.

        The hidden states include padding and are valid until the next run.
        """
        self.steps[desc if desc.mode else BatchExecutionDescriptor(desc.mode, 0)] += 1
        max_tokens = max(max_tokens, desc.tokens)
        forward_metadata = self.metadata_builder.plan(
            num_real_tokens, desc.tokens, max_tokens, bool(desc.mode)
        )
        if desc.mode == CUDAGraphMode.FULL:
            return self.graphs[desc].replay()
        inputs = self._inputs.get(desc) or self.buffers.for_model(desc.tokens)
        with self._context(desc, inputs, forward_metadata):
            return self.graphs[desc].replay() if desc.mode else self._forward(inputs)

    def run_ubatches(self, ubatches: Sequence[InputBatch], dp_state: DPSyncState) -> Tensor:
        """Run two ubatches eagerly, with dual-batch overlap. Their `seq_lens` must be exact."""
        self.overlapped_steps += 1
        calls = []
        first_token = 0
        max_ubatch_tokens = (dp_state.first_ubatch_tokens, dp_state.second_ubatch_tokens)
        for ubatch, buffers, builder, max_tokens in zip(
            ubatches, self._ubatch_buffers, self._ubatch_builders, max_ubatch_tokens, strict=True
        ):
            buffers.stage(ubatch, tokens := ubatch.num_tokens)
            inputs = buffers.for_model(tokens)
            forward_metadata = builder.plan(tokens, tokens, max_tokens, False)
            with self._context(
                BatchExecutionDescriptor(CUDAGraphMode.NONE, tokens), inputs, forward_metadata
            ):
                calls.append((get_forward_context(), partial(self._forward, inputs, first_token)))
            first_token += tokens
        with self._ops.forward_pass():
            return torch.cat(run_ubatches(calls))

    def check_positions(self) -> None:
        """Refuse the launch if the model cannot encode the last position of the longest request.

        vLLM may allow a `max_model_len` beyond the model's position table, and the first request to
        get that far would crash the engine.
        """

        def is_out_of_range(position: int) -> bool:
            positions: Any = self.buffers.for_model(1).arguments["positions"]
            positions.fill_(position)
            try:
                with self._ops.checking_indices():
                    self.run(BatchExecutionDescriptor(CUDAGraphMode.NONE, 1))
            except IndexError:
                if position == 0:  # position 0 always exists, so the error has another cause
                    raise
                return True
            return False

        length = self.buffers.extras.positions or self._config.model_config.max_model_len
        if is_out_of_range(length - 1):
            limit = bisect_left(range(length), True, key=is_out_of_range)
            raise LaunchError(
                f"The {self._name} can encode {limit} positions, and requests may have {length} "
                f"tokens. Set --max-model-len {limit}."
            )

    def _forward(self, inputs: ModelInputs, first_token: int = 0) -> Tensor:
        return self._model_forward(inputs.arguments, first_token)

    @contextmanager
    def _context(
        self,
        desc: BatchExecutionDescriptor,
        inputs: ModelInputs,
        forward_metadata: ForwardMetadata,
        has_graph_break: bool = False,
    ) -> Iterator[None]:
        config = self._config
        encoding = EncoderMetadata(inputs.query_start_loc_np, has_graph_break)
        metadata: dict[str, object] = dict.fromkeys(self._encoder_layers, encoding)
        only_writes_cache = self.buffers.extras.only_writes_cache
        for layer, batch in inputs.batches.items():
            if isinstance(batch, MambaMetadata):
                metadata[layer] = CannMambaMetadata(batch, has_graph_break)
            else:
                metadata[layer] = CannAttentionMetadata(batch, has_graph_break, only_writes_cache)
        descriptor = BatchDescriptor(desc.tokens, num_active_loras=desc.has_lora)
        # Without token counts vLLM would all-reduce them across DP ranks again. Only vLLM's own
        # kernels read them, so the values need not be exact.
        ranks = config.parallel_config.data_parallel_size
        counts = torch.full((ranks,), desc.tokens, device="cpu") if ranks > 1 else None
        with (
            set_forward_context(metadata, config, desc.tokens, counts, desc.mode, descriptor),
            self._ops.forward_pass(),
        ):
            get_forward_context().additional_kwargs[KEY] = forward_metadata
            yield


class _CollectiveCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.count += op.namespace == "c10d"
        return op(*args, **kwargs or {})
