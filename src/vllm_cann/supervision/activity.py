"""A worker's current activity, in shared memory that its watchdog reads without the GIL."""

import ctypes
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_ERROR_BYTES = 300
# The host cannot see whether an NPU is busy, so it assumes so for as long as a slow one would be.
_SLOWEST_TOKENS_A_SECOND = 100


class Activity(ctypes.Structure):
    """The counters and flags that a worker writes and its watchdog reads."""

    _fields_ = (
        ("steps", ctypes.c_int64),  # steps started
        ("open_steps", ctypes.c_int64),  # one thread may await a result as another starts a step
        ("calls", ctypes.c_int64),  # `collective_rpc` calls other than steps
        ("is_in_call", ctypes.c_bool),
        ("has_call_failed", ctypes.c_bool),  # the latest call
        ("device_busy_until", ctypes.c_double),  # by the monotonic clock
        ("step_error", ctypes.c_char * _ERROR_BYTES),
    )

    @classmethod
    def in_file(cls, descriptor: int) -> "Activity":
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))


_own: Activity | None = None  # None if this process has no watchdog
_lock = threading.Lock()


def share() -> int:
    """Start recording. Returns a file descriptor for the watchdog, which the caller closes."""
    global _own
    descriptor = os.memfd_create("activity")
    os.ftruncate(descriptor, ctypes.sizeof(Activity))
    _own = Activity.in_file(descriptor)
    return descriptor


def watched_step(method: Callable[P, T]) -> Callable[P, T]:
    """Decorate a method that runs a step or waits for its result.

    After one step has failed, every later step raises. vLLM only logs the error of a rank whose
    reply it does not read, and that rank's next collective would pair with one from the failed
    step.
    """

    @wraps(method)
    def step(*args: P.args, **kwargs: P.kwargs) -> T:
        if (own := _own) is None:
            return method(*args, **kwargs)
        if own.step_error:
            raise RuntimeError(f"An earlier step failed: {own.step_error.decode(errors='ignore')}")
        with _lock:
            own.steps += 1
            own.open_steps += 1
        try:
            return method(*args, **kwargs)
        except Exception as error:
            own.step_error = repr(error).encode(errors="replace")[:_ERROR_BYTES]
            raise
        finally:
            with _lock:
                own.open_steps -= 1

    return step


def expect_device_work(tokens: int) -> None:
    """Record that the device has been given a step of `tokens` tokens."""
    if _own is not None:
        done = time.monotonic() + tokens / _SLOWEST_TOKENS_A_SECOND
        _own.device_busy_until = max(_own.device_busy_until, done)


@contextmanager
def watched_call() -> Iterator[None]:
    """Record a `collective_rpc` call for the duration of the block."""
    own = _own or Activity()
    own.has_call_failed = False
    own.calls += 1
    own.is_in_call = True
    try:
        yield
    except Exception:
        own.has_call_failed = True
        raise
    finally:
        own.is_in_call = False
