"""LoRA in the runner: each step's adapters in their slots, and each token told its slot."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.outputs import AsyncModelRunnerOutput

from vllm_cann.errors import LaunchError
from vllm_cann.ops import Backend, UnsupportedError
from vllm_cann.ops.adapters import Term
from vllm_cann.worker.adapters_manager import AdapterFile, AdapterManager, logger
from vllm_cann.worker.adapters_scheduler import LaterFailingOutput
from vllm_cann.worker.requests import Batch, Request


class NoAdapters:
    @property
    def manager(self) -> AdapterManager:
        raise ValueError("LoRA is not enabled. Start the engine with --enable-lora.")

    def stage(self, batch: Batch) -> bool:
        """Whether the step needs the pass with adapters."""
        return False

    def report(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        """The step's output, with the requests whose adapters failed."""
        return output

    @contextmanager
    def assuming_the_worst(self) -> Iterator[None]:
        """To measure memory: every token has another slot than the one before."""
        yield


class Adapters(NoAdapters):
    def __init__(self, config: VllmConfig, ops: Backend, model: Any) -> None:
        self._manager = AdapterManager(config, ops.device, {}, AdapterFile)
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
        self._problems: WeakKeyDictionary[Request, str | None] = WeakKeyDictionary()
        self._failed: dict[str, str] = {}  # in this step
        self._is_rehearsing = False

    @property
    def manager(self) -> AdapterManager:
        return self._manager

    def stage(self, batch: Batch) -> bool:
        adapted = [request for request in batch.requests if request.adapter]
        self._activate(adapted)
        self._failed = {r.id: problem for r in adapted if (problem := self._problems[r])}
        places = {adapter: slot for slot, adapter in enumerate(self._slots.lora_index_to_id)}
        slots = np.full(len(batch.requests), -1, np.int32)
        for at, request in enumerate(batch.requests):
            if request.adapter and request.id not in self._failed:
                slots[at] = places[request.adapter.lora_int_id]
        by_token = slots.repeat(np.diff(batch.query_starts))
        if self._is_rehearsing:
            by_token = np.arange(len(by_token), dtype=np.int32) % 2 - 1
            slots = by_token[: len(slots)]
        self._rows.tokens.put(by_token)
        self._rows.samples.put(slots[batch.sampled_requests])
        return bool(self._rows.tokens.adapted_rows)

    def _activate(self, requests: list[Request]) -> None:
        """Those that have a slot come first, so that none loses it to another of the step."""
        placed, ready = set(self._slots.lora_index_to_id), self._slots.pinned
        for request in sorted(requests, key=lambda r: _number(r) not in placed):
            adapter, is_new = request.adapter, request not in self._problems
            assert adapter is not None
            reloads = is_new and adapter.load_inplace
            if self._problems.setdefault(request) or (adapter.adapter_id in ready and not reloads):
                continue
            try:
                self._manager.require_room(ready | {adapter.adapter_id}, adapter.name)
                self._manager.add_adapter(adapter if reloads else _without_reloading(adapter))
                ready.add(adapter.adapter_id)
            except Exception as error:  # it fails this request, and not the engine
                logger.error("Request %s fails. %s", request.id, error)
                self._problems[request] = str(error)

    def report(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        return LaterFailingOutput(output, self._failed) if self._failed else output

    @contextmanager
    def assuming_the_worst(self) -> Iterator[None]:
        self._is_rehearsing = True
        banks = [bank for layer in self._slots.modules.values() for bank in layer.banks]
        for bank in banks:  # an empty one would be skipped
            a = torch.zeros(bank.shape.groups, 1, bank.shape.inputs, dtype=bank.shape.dtype)
            bank.store(0, [Term(a, a[..., :1])])
        yield
        for bank in banks:
            bank.store(0, ())
        self._is_rehearsing = False
        self.stage(Batch.empty())


class AdapterCalls:
    """What vLLM's worker asks of a runner."""

    adapters: NoAdapters

    def add_lora(self, request: LoRARequest) -> bool:
        return self.adapters.manager.add_adapter(request)

    def remove_lora(self, number: int) -> bool:
        return self.adapters.manager.remove_adapter(number)

    def pin_lora(self, number: int) -> bool:
        return self.adapters.manager.pin_adapter(number)

    def list_loras(self) -> set[int]:
        return self.adapters.manager.list_adapters()


def adapters_for(config: VllmConfig, ops: Backend, model: nn.Module) -> NoAdapters:
    return Adapters(config, ops, model) if config.lora_config else NoAdapters()


def _number(request: Request) -> int | None:
    return request.adapter.adapter_id if request.adapter else None


def _without_reloading(adapter: LoRARequest) -> LoRARequest:
    return msgspec.structs.replace(adapter, load_inplace=False) if adapter.load_inplace else adapter
