"""Raises errors in calls of `LLM` that would otherwise hang, or silently return nothing."""

import sys
import traceback
from typing import Any

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput

_BLOCKING = "_run_completion", "_run_chat", "_render_and_run_requests", "_run_tiling_engine"
_GUARDED = "_vllm_cann_has_guarded_it"


def guard_offline_call() -> None:
    """Checks the engine if a blocking method of `LLM` is adding this request.

    vLLM's hook for requests does not say who calls, so this looks up the stack.
    """
    if (module := sys.modules.get("vllm.entrypoints.llm")) is None:
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in _BLOCKING and isinstance(
            llm := frame.f_locals.get("self"), module.LLM
        ):
            # Asking a busy engine waits for its step, so only a call's first request does. The
            # mark is in the call's frame, with which it ends.
            if _GUARDED not in frame.f_locals:
                _guard(llm.llm_engine)
            frame.f_locals[_GUARDED] = True
            return


def _guard(engine: Any) -> None:
    # vLLM queues the requests of a sleeping engine, which suits a server and `LLM.enqueue`. But
    # this call would wait in the thread that alone could wake it.
    if engine.is_sleeping():
        raise ValueError("The engine is asleep. Call wake_up() first, or use enqueue().")
    if engine.model_config.runner_type == "pooling":
        engine.output_processor.__class__ = _RaisingOutputProcessor


class _RaisingOutputProcessor(OutputProcessor):
    """An output processor that raises a failed pooling request's error.

    A pooling result has no `finish_reason`, so it would only be empty.
    """

    def process_outputs(
        self, engine_core_outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any
    ) -> OutputProcessorOutput:
        awaited = (one for one in engine_core_outputs if one.request_id in self.request_states)
        errors = [output.error for output in awaited if output.error]
        processed = super().process_outputs(engine_core_outputs, *args, **kwargs)
        if errors:
            raise errors[0].to_exception()  # vLLM then aborts the call's other requests
        return processed
