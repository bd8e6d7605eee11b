"""Expert-parallel load balancing (EPLB) while serving."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count, repeat

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from vllm.distributed import get_world_group
from vllm.logger import init_logger

from vllm_cann.device import current_backend
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.eplb.expert_map import Placement, write_placement, write_recording
from vllm_cann.eplb.policy import plan, rank_loads
from vllm_cann.errors import LaunchError
from vllm_cann.moe.method import biases_of
from vllm_cann.moe.placement import PlacedExperts
from vllm_cann.ops import UnsupportedError

logger = init_logger("vllm.cann")

_PLANNING_LIMIT_SECONDS = 60


class EPLBController:
    """The cycle of counting expert load, planning a new placement and moving the experts.

    All ranks must call `before_step` once per step, because it runs collectives.
    """

    def __init__(self, parallel_state: ParallelState, model: nn.Module) -> None:
        assert parallel_state.placement is not None
        self._options = parallel_state.options.eplb_config
        self._ep_group = parallel_state.ep
        self._ops = current_backend()
        self._world = get_world_group()
        self.placement = parallel_state.placement.copy()  # for the layers of all pipeline stages
        self.moves = 0  # the number of experts moved to this rank
        self._layers = {m.number: m for m in model.modules() if isinstance(m, PlacedExperts)}
        (layers, _, slots) = self.placement.shape
        moves = self._options.dynamic_eplb
        # The number of tokens that each physical expert on this rank has processed.
        self.counts = torch.zeros(layers, slots, dtype=torch.int64, device=self._ops.device)
        for number, layer in self._layers.items():
            layer.method.counted = self.counts[number]
        self._memory = {n: _memory(layer) for n, layer in self._layers.items() if moves}
        self._steps: Iterator[None] = iter(())

    def start(self) -> None:
        """Begin the cycle.

        Call this after the dummy steps at start, so that they are not counted.
        """
        self._steps = self._run()

    def before_step(self) -> None:
        next(self._steps, None)

    def _run(self) -> Iterator[None]:
        options = self._options
        for _ in range(1) if options.gate_eplb else count():
            self.counts.zero_()
            yield from repeat(None, options.expert_heat_collection_interval)
            planning = self._start_planning(self._loads())
            yield from repeat(None, options.algorithm_execution_interval)
            planned = self._from_first_rank(planning)
            for number, new in enumerate(planned if options.dynamic_eplb else ()):
                if (new != self.placement[number]).any():
                    if number in self._layers:
                        self._move(self._layers[number], new)
                    self.placement[number] = new
                    yield

    def _loads(self) -> NDArray[np.int64]:
        """The token count of each logical expert, [layers, experts], summed over all ranks."""
        loads = torch.zeros(len(self.placement), self.placement.max() + 1, dtype=torch.int64)
        local_experts = torch.from_numpy(self.placement[:, self._ep_group.rank])
        loads.scatter_add_(1, local_experts, self._ops.download([self.counts])()[0])
        dist.all_reduce(loads, group=self._world.cpu_group)
        return loads.numpy()

    def _start_planning(self, loads: NDArray[np.int64]) -> Future[Placement] | None:
        if self._world.rank:
            return None
        # A thread, because vLLM's daemon workers cannot have children.
        threads = ThreadPoolExecutor(1)
        planning = threads.submit(self._plan, loads, self.placement.copy())
        threads.shutdown(wait=False)
        return planning

    def _plan(self, loads: NDArray[np.int64], before: Placement) -> Placement:
        after: Placement = plan(loads, before)
        if not loads.any():
            return after
        peaks = [rank_loads(loads, placement).max(1).sum() for placement in (before, after)]
        mean = loads.sum() / before.shape[1]
        logger.info(
            "The busiest ranks carry %.2f times the mean load of experts, and %.2f by a new plan.",
            *(peak / mean for peak in peaks),
        )
        try:
            if path := self._options.expert_map_record_path:
                write_recording(path, loads, before, after)
            if path := self._options.expert_placement_path:
                write_placement(path, after)
        except (OSError, LaunchError) as error:  # keep serving
            logger.error("The expert map was not recorded: %s", error)
        return after

    def _from_first_rank(self, planning: Future[Placement] | None) -> Placement:
        planned = self.placement.copy()
        if planning is not None:
            planned[:] = planning.result(_PLANNING_LIMIT_SECONDS)
        dist.broadcast(torch.from_numpy(planned), 0, self._world.cpu_group)
        return planned

    def _move(self, layer: PlacedExperts, new: Placement) -> None:
        """Move a layer's experts to the placement `new`.

        Weights and scales are sent in packed form and written in place, so graphs stay valid.
        """
        group = self._ep_group
        old = layer.placement
        # This rank's physical experts to send, by destination.
        to_send: list[list[int]] = [[] for _ in old]
        # Its physical experts to overwrite, by source.
        to_receive: list[list[int]] = [[] for _ in old]
        for rank, slot in np.argwhere(new != old).tolist():
            replicas = np.argwhere(old == new[rank, slot])
            source, source_slot = replicas[rank % len(replicas)].tolist()
            if source == group.rank:
                to_send[rank].append(source_slot)
            if rank == group.rank:
                to_receive[source].append(slot)
        sources, targets = (
            [slot for some in side for slot in some] for side in (to_send, to_receive)
        )
        for memory in self._memory[layer.number]:
            rows = torch.stack([memory[slot] for slot in sources]) if sources else memory[:0]
            rows = group.all_to_all(rows, [*map(len, to_send)], [*map(len, to_receive)])
            for slot, row in zip(targets, rows, strict=True):
                memory[slot].copy_(row)
        layer.adopt(new)
        self.moves += len(targets)


def _memory(layer: PlacedExperts) -> list[Tensor]:
    by_expert = current_backend().moe.memory_by_expert
    biases = [bias.data.view(torch.int8) for bias in biases_of(layer) if bias is not None]
    try:
        return [*chain.from_iterable(map(by_expert, layer.method.packed(layer))), *biases]
    except UnsupportedError as reason:
        raise LaunchError(
            f"The experts of {layer.layer_name} cannot move: {reason}. Remove dynamic_eplb."
        ) from None
