"""Refusing a call that would wait for ever."""

import sys
import traceback

_BLOCKING = "_run_completion", "_run_chat", "_render_and_run_requests", "encode"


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
            engine = llm.llm_engine
            # Asking a busy engine would wait for its step, so only the first request does.
            if not engine.get_num_unfinished_requests() and engine.is_sleeping():
                raise ValueError("The engine is asleep. Call wake_up() first, or use enqueue().")
            return
