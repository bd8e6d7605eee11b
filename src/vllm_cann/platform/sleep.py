"""Refusing a call that would wait for ever."""

import sys
import traceback

_BLOCKING = "_run_completion", "_run_chat", "_render_and_run_requests", "_run_tiling_engine"
_ASKED = "_vllm_cann_found_it_awake"


def refuse_to_wait_while_asleep() -> None:
    """vLLM queues the requests of a sleeping engine, which suits a server and `LLM.enqueue`. But
    `LLM.generate` then waits in the thread that alone could wake it. vLLM's one hook for requests
    does not say who calls, so this looks up the stack."""
    if (module := sys.modules.get("vllm.entrypoints.llm")) is None:
        return
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in _BLOCKING and isinstance(
            llm := frame.f_locals.get("self"), module.LLM
        ):
            # Asking a busy engine waits for its step, so only a call's first request does. The
            # mark is in the call's frame, with which it ends.
            if _ASKED not in frame.f_locals and llm.llm_engine.is_sleeping():
                raise ValueError("The engine is asleep. Call wake_up() first, or use enqueue().")
            frame.f_locals[_ASKED] = True
            return
