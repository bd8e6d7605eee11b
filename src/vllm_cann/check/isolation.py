"""Running a function in a forked process, since a process starts only one worker."""

import logging
import multiprocessing
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

import msgspec

from vllm_cann.errors import LaunchError
from vllm_cann.process import end_with_parent, reasons_for
from vllm_cann.simulator import SimulatorError

T = TypeVar("T")
LIMIT_SECONDS = 900


class Outcome(msgspec.Struct, Generic[T]):
    value: T
    problems: list[str] = msgspec.field(default_factory=list)
    warnings: list[str] = msgspec.field(default_factory=list)


@contextmanager
def collect_diagnostics(problems: list[str], warnings: list[str]) -> Iterator[None]:
    """Adds the block's exception to `problems`, and vLLM's logged warnings to `warnings`."""
    make_record = logging.getLogRecordFactory()
    hidden = list[Any]()

    def make_and_collect(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        is_vllms = record.name.partition(".")[0] == "vllm"
        if record.funcName == "_try_inspect_model_cls" and record.exc_info:
            hidden.append(record.exc_info[1])  # vLLM then says only that the log has the cause
            return record
        is_retry = record.funcName == "with_retry"  # the last failure is raised
        if record.levelno >= logging.WARNING and is_vllms and not is_retry:
            warnings.append(" ".join(record.getMessage().split()))
        return record

    # A handler would be dropped when vLLM configures logging.
    logging.setLogRecordFactory(make_and_collect)
    try:
        yield
    except Exception as error:
        traceback.print_exc()  # for --verbose
        cause = hidden[0] if hidden and "failed to be inspected" in str(error) else error
        problems += map(_with_flag, _problems(cause))
        problems += getattr(cause, "__notes__", ())
    except SystemExit as ending:  # how a worker in a child process reports a `LaunchError`
        if not isinstance(ending.__context__, LaunchError):
            raise
        traceback.print_exception(ending.__context__)
        problems += map(_with_flag, _problems(ending.__context__))
    finally:
        logging.setLogRecordFactory(make_record)


def run_in_fork(function: Callable[[T], None], value: T) -> Outcome[T]:
    """Calls `function(value)` in a child process, and returns `value` as far as it was filled."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(function, value, writer))
    child.start()
    writer.close()
    try:
        if not reader.poll(LIMIT_SECONDS):
            problem = f"The check did not end in {LIMIT_SECONDS} s. Add --verbose to see its log."
            return Outcome(value, [problem])
        return msgspec.json.decode(reader.recv_bytes(), type=Outcome[type(value)])  # type: ignore[misc,no-any-return]
    except EOFError:
        return Outcome(
            value, ["The check's process died. To see why, add --verbose or read dmesg."]
        )
    finally:
        child.kill()
        child.join()


def _run(function: Callable[[T], None], value: T, writer: Connection) -> None:
    end_with_parent(signal.SIGKILL)
    outcome = Outcome(value)
    with collect_diagnostics(outcome.problems, outcome.warnings):
        function(value)
    sys.stdout.flush()
    writer.send_bytes(msgspec.json.encode(outcome))


def _with_flag(problem: str) -> str:
    if "ConfigTokenizer" in problem:  # as torch words it
        return f"{problem} Correct PYTORCH_NPU_ALLOC_CONF."
    size = re.search("(tensor|pipeline|data) parallel size", problem)  # as vLLM words it
    return f"{problem} Change --{size[1]}-parallel-size." if size else problem


def _problems(error: Exception) -> list[str]:
    if isinstance(error, LaunchError):  # a line for each
        return str(error).splitlines()
    if reasons := reasons_for(error):
        return [" ".join(reason.split()) for reason in reasons]
    text = " ".join(str(error).split())
    if isinstance(error, SimulatorError):
        return [f"The chip would refuse this. {text}"]
    if isinstance(error, ValueError | OSError) and text:  # vLLM's refusals
        return [text]
    place = traceback.extract_tb(error.__traceback__)[-1]
    return [f"The launch fails with {type(error).__name__} in {place.name}: {text or place.line}"]
