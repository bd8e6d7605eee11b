"""Bindings for the ACL runtime calls that torch_npu does not expose."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

TO_DEVICE = 1
TO_HOST = 2
_OUT_OF_MEMORY = 207001
_SIGNATURES = {
    "ReserveMemAddress": (c_void_p, c_size_t, c_size_t, c_void_p, c_uint64),
    "ReleaseMemAddress": (c_void_p,),
    "MallocPhysical": (c_void_p, c_size_t, c_void_p, c_uint64),
    "FreePhysical": (c_void_p,),
    "MapMem": (c_void_p, c_size_t, c_size_t, c_void_p, c_uint64),
    "UnmapMem": (c_void_p,),
    "MallocHost": (c_void_p, c_size_t),
    "FreeHost": (c_void_p,),
    "Memcpy": (c_void_p, c_size_t, c_void_p, c_size_t, c_int),
    "Memset": (c_void_p, c_size_t, c_int, c_size_t),
}


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libascendcl.so")  # the one that torch_npu has loaded
    for name, types in _SIGNATURES.items():
        getattr(library, f"aclrt{name}").argtypes = types
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return library


def call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), f"aclrt{name}")(*arguments):
        reason = (_library().aclGetRecentErrMsg() or b"").decode(errors="replace")
        error_type = MemoryError if code == _OUT_OF_MEMORY else RuntimeError
        raise error_type(f"aclrt{name} failed with error {code}: {reason}")


def make(name: str, *arguments: Any) -> int:
    call(name, byref(result := c_void_p()), *arguments)
    return result.value or 0


def copy(target: int, source: int, size: int, direction: int) -> None:
    """A blocking copy, outside any stream."""
    call("Memcpy", target, size, source, size, direction)
