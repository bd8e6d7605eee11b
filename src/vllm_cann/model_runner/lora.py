"""The runner's side of LoRA: loading a step's adapters into slots, and mapping tokens to slots."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.errors import LaunchError
from vllm_cann.lora.manager import CannWorkerLoRAManager, LoadedLoRA
from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.ops import Backend, UnsupportedError
from vllm_cann.ops.lora import LoRAWeights
from vllm_cann.scheduler.outputs import CLIENT_ERROR, StepMetadata, StepReport


class NoLoRARunner:
    """The LoRA interface of the runner, and its behaviour when LoRA is disabled."""

    @property
    def manager(self) -> CannWorkerLoRAManager:
        raise ValueError("LoRA is not enabled. Start the engine with --enable-lora.")

    def load(self, metadata: StepMetadata, report: StepReport) -> None:
        """Load the adapters that waiting requests need."""

    def extend_dp_state(self, dp_state: DPSyncState, batch: InputBatch) -> DPSyncState:
        return dp_state

    def activate(self, batch: InputBatch, metadata: StepMetadata, report: StepReport) -> list[str]:
        """Put the batch's adapters into slots.

        Returns the ids of requests whose adapter is missing or differs from what the scheduler
        assumed.
        """
        return []

    def stage(self, batch: InputBatch) -> bool:
        """Upload the token-to-slot mapping, and return whether any token uses an adapter."""
        return False

    @contextmanager
    def assuming_the_worst(self) -> Iterator[None]:
        """For the profile run: give adjacent tokens different slots, which takes most memory."""
        yield


class LoRARunner(NoLoRARunner):
    """The LoRA interface of the runner when LoRA is enabled."""

    def __init__(self, config: VllmConfig, ops: Backend, model: Any) -> None:
        self._manager = CannWorkerLoRAManager(config, ops.device, {}, LoadedLoRA)
        try:
            self._manager.create_lora_manager(model, config)
        except torch.OutOfMemoryError:
            raise LaunchError(
                "The slots for LoRA adapters do not fit beside the weights. Lower --max-loras or "
                "--max-lora-rank, or name fewer layers with --lora-target-modules."
            ) from None
        except UnsupportedError as error:
            raise LaunchError(
                f"There is no room for LoRA on experts: {error}. Lower --max-loras or "
                "--max-expert-lora-rank."
            ) from None
        self._slots = self._manager.slots
        if not self._slots.modules:
            raise LaunchError("--lora-target-modules names no layer of this model. Correct it.")
        (wrapper,) = self._slots.punica_wrapper_mapping.values()
        self._punica: Any = wrapper
        self._is_profiling = False

    @property
    def manager(self) -> CannWorkerLoRAManager:
        return self._manager

    def load(self, metadata: StepMetadata, report: StepReport) -> None:
        if self._slots.pinned != metadata.pinned_loras:
            report.pinned_loras = frozenset(self._slots.pinned)
        for request_id, adapter in metadata.loras_to_load.items():
            try:
                self._manager.add_adapter(adapter)
            except Exception as error:  # fail this request, not the engine
                report.errors[request_id] = RequestError(CLIENT_ERROR, str(error))
            else:
                report.lora_digests[adapter.adapter_id] = self._manager.digest(adapter.adapter_id)

    def extend_dp_state(self, dp_state: DPSyncState, batch: InputBatch) -> DPSyncState:
        return dp_state._replace(has_lora=any(r.lora_request for r in batch.requests))

    def activate(self, batch: InputBatch, metadata: StepMetadata, report: StepReport) -> list[str]:
        wanted = {
            r.lora_request.adapter_id: r.lora_request for r in batch.requests if r.lora_request
        }
        loaded = set(self._slots.lora_index_to_id)
        ready = self._slots.pinned
        changed = set()
        # Activate adapters that already have a slot first, so that the others cannot evict them.
        for lora_id in sorted(wanted, key=lambda lora_id: lora_id not in loaded):
            adapter = _without_reloading(wanted[lora_id])
            try:
                self._manager.require_room(ready | {lora_id}, adapter.name)
                self._manager.add_adapter(adapter)
            except Exception:  # the scheduler makes the requests wait, then asks for a load
                digest = None
            else:
                digest = self._manager.digest(lora_id)
                ready.add(lora_id)
            if digest is None or digest != metadata.lora_digests.get(lora_id):
                report.lora_digests[lora_id] = digest
                changed.add(adapter.name)
        return [
            r.req_id for r in batch.requests if r.lora_request and r.lora_request.name in changed
        ]

    def stage(self, batch: InputBatch) -> bool:
        slot_by_id = {adapter: slot for slot, adapter in enumerate(self._slots.lora_index_to_id)}
        slots = np.full(len(batch.requests), -1, np.int32)
        for at, request in enumerate(batch.requests):
            if request.lora_request:
                slots[at] = slot_by_id.get(request.lora_request.lora_int_id, -1)
        by_token = slots.repeat(np.diff(batch.query_start_loc))
        if self._is_profiling:
            by_token = np.arange(len(by_token), dtype=np.int32) % 2 - 1
            slots = by_token[: len(slots)]
        self._punica.tokens.put(by_token)
        self._punica.samples.put(slots[batch.sampled_requests])
        return bool(self._punica.tokens.lora_rows)

    @contextmanager
    def assuming_the_worst(self) -> Iterator[None]:
        self._is_profiling = True
        stacks = [stack for layer in self._slots.modules.values() for stack in layer.stacks]
        for stack in stacks:  # an empty stack would be skipped
            a = torch.zeros(stack.shape.groups, 1, stack.shape.inputs, dtype=stack.shape.dtype)
            stack.store(0, [LoRAWeights(a, a[..., :1])])
        yield
        for stack in stacks:
            stack.store(0, ())
        self._is_profiling = False
        self.stage(InputBatch.empty())


class LoRAModelRunnerMixin:
    """The LoRA methods that vLLM's worker calls on a model runner."""

    @property
    def lora(self) -> NoLoRARunner:
        raise NotImplementedError

    def add_lora(self, request: LoRARequest) -> bool:
        return self.lora.manager.add_adapter(request)

    def remove_lora(self, number: int) -> bool:
        return self.lora.manager.remove_adapter(number)

    def pin_lora(self, number: int) -> bool:
        return self.lora.manager.pin_adapter(number)

    def list_loras(self) -> set[int]:
        return self.lora.manager.list_adapters()


def create_lora_runner(config: VllmConfig, ops: Backend, model: nn.Module) -> NoLoRARunner:
    return LoRARunner(config, ops, model) if config.lora_config else NoLoRARunner()


def _without_reloading(adapter: LoRARequest) -> LoRARequest:
    return msgspec.structs.replace(adapter, load_inplace=False) if adapter.load_inplace else adapter
