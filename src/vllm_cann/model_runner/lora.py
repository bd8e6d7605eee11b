"""LoRA in the runner: each step's adapters in their slots, and each token told its slot."""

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

from vllm_cann.errors import LaunchError
from vllm_cann.lora.manager import CannWorkerLoRAManager, LoadedLoRA
from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.ops import Backend, UnsupportedError
from vllm_cann.ops.lora import LoRAWeights
from vllm_cann.scheduler.outputs import CLIENT_ERROR, StepMetadata, StepReport


class NoLoRARunner:
    @property
    def manager(self) -> CannWorkerLoRAManager:
        raise ValueError("LoRA is not enabled. Start the engine with --enable-lora.")

    def load(self, metadata: StepMetadata, report: StepReport) -> None:
        """Load the adapters of the requests that wait for one."""

    def activate(self, batch: InputBatch, metadata: StepMetadata, report: StepReport) -> list[str]:
        """Returns the requests whose adapter is not the one that the scheduler has assumed."""
        return []

    def stage(self, batch: InputBatch) -> bool:
        """Whether the step needs the pass with adapters."""
        return False

    @contextmanager
    def assuming_the_worst(self) -> Iterator[None]:
        """To measure memory: every token has another slot than the one before."""
        yield


class LoRARunner(NoLoRARunner):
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
        self._rows: Any = wrapper
        self._is_rehearsing = False

    @property
    def manager(self) -> CannWorkerLoRAManager:
        return self._manager

    def load(self, metadata: StepMetadata, report: StepReport) -> None:
        if self._slots.pinned != metadata.pinned_loras:
            report.pinned_loras = frozenset(self._slots.pinned)
        for request_id, adapter in metadata.loras_to_load.items():
            try:
                self._manager.add_adapter(adapter)
            except Exception as error:  # it fails this request, and not the engine
                report.errors[request_id] = RequestError(CLIENT_ERROR, str(error))
            else:
                report.lora_digests[adapter.adapter_id] = self._manager.digest(adapter.adapter_id)

    def activate(self, batch: InputBatch, metadata: StepMetadata, report: StepReport) -> list[str]:
        wanted = {
            r.lora_request.adapter_id: r.lora_request for r in batch.requests if r.lora_request
        }
        placed, ready = set(self._slots.lora_index_to_id), self._slots.pinned
        changed = set()
        # Those that have a slot come first, so that none loses it to another of the step.
        for lora_id in sorted(wanted, key=lambda lora_id: lora_id not in placed):
            adapter = _without_reloading(wanted[lora_id])
            try:
                self._manager.require_room(ready | {lora_id}, adapter.name)
                self._manager.add_adapter(adapter)
            except Exception:  # the scheduler has its requests wait, and then asks for a load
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
        places = {adapter: slot for slot, adapter in enumerate(self._slots.lora_index_to_id)}
        slots = np.full(len(batch.requests), -1, np.int32)
        for at, request in enumerate(batch.requests):
            if request.lora_request:
                slots[at] = places.get(request.lora_request.lora_int_id, -1)
        by_token = slots.repeat(np.diff(batch.query_start_loc))
        if self._is_rehearsing:
            by_token = np.arange(len(by_token), dtype=np.int32) % 2 - 1
            slots = by_token[: len(slots)]
        self._rows.tokens.put(by_token)
        self._rows.samples.put(slots[batch.sampled_requests])
        return bool(self._rows.tokens.lora_rows)

    @contextmanager
    def assuming_the_worst(self) -> Iterator[None]:
        self._is_rehearsing = True
        banks = [bank for layer in self._slots.modules.values() for bank in layer.banks]
        for bank in banks:  # an empty one would be skipped
            a = torch.zeros(bank.shape.groups, 1, bank.shape.inputs, dtype=bank.shape.dtype)
            bank.store(0, [LoRAWeights(a, a[..., :1])])
        yield
        for bank in banks:
            bank.store(0, ())
        self._is_rehearsing = False
        self.stage(InputBatch.empty())


class LoRAModelRunnerMixin:
    """What vLLM's worker asks of a runner."""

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
