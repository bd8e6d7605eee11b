"""The real bindings over kernels that run in `replayer.cpp`, on copies of their tensors."""

import bisect
import ctypes
import struct
import subprocess
import tempfile
from collections import Counter
from contextlib import suppress

import numpy as np
from torch import Tensor

from vllm_cann.backends.cpu.library import Call, KernelLibrary, pack_call, raise_refusal

# The arguments that a kernel may write, if not the first alone.
WRITTEN = {
    "attend": (7,),
    "attend_latents": (6,),
    "convolve": (0, 7),
    "elementwise": (5,),
    "gather_ranks": (0, 4),
    "norm": (0, 10),
    "pack_compressed": (0, 4),
    "quantize_lut4": (0, 1),
    "recur": (0, 20),
    "reduce_ranks": (0, 5),
    "route": (0, 1),
    "select_keys": (5,),
    "sort_by_expert": (0, 1, 2),
    "use_threads": (),
    "write_cache": (0, 2),
    "write_index_keys": (0, 2),
    "write_latents": (0, 2),
}
ADAPTER_TERMS = 10  # the one argument that holds addresses, in its first two columns


class KernelFault(AssertionError):
    pass


class IsolatedLibrary(KernelLibrary):
    """Here a tape is the numbers of its calls, as addresses are not known until it runs."""

    def __init__(self, command):
        self._calls, self._log = [], tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        self.kernels = Counter()
        self.runnable_levels = self._receive_text().decode().split()

    @property
    def is_alive(self):
        return self._process.poll() is None

    def close(self):
        self._process.kill()
        with suppress(BrokenPipeError), self._process, self._log:
            pass

    def forget_calls(self):
        self._calls.clear()

    def encode(self, call):
        self._calls.append(call)
        return _numbers(len(self._calls) - 1)

    def run(self, tape):
        calls = [self._calls[number] for number in np.frombuffer(tape, np.int64)]
        self.kernels.update(call.kernel for call in calls)
        names = list({call.kernel for call in calls})
        memory = _Memory([x for call in calls for x in call.arguments if _has_memory(x)])
        self._send(
            _numbers(len(names)),
            *(_text(f"kernel_{name}".encode()) for name in names),
            _numbers(len(memory.buffers), *map(len, memory.buffers)),
        )
        kernels = dict(zip(names, self._receive_numbers(len(names)), strict=True))
        addresses = self._receive_numbers(len(memory.buffers))

        def moved(address):
            number, offset = memory.find(address)
            return addresses[number] + offset

        def entry(kernel, arguments):
            fields = (moved(x.data_ptr()) if _has_memory(x) else x for x in arguments)
            return pack_call(kernels[kernel], Call(kernel, tuple(fields)))

        sent = [buffer.copy() for buffer in memory.buffers]
        for terms in (c.arguments[ADAPTER_TERMS] for c in calls if c.kernel == "add_adapters"):
            there = memory.view(sent, terms).view(np.int64).reshape(terms.shape)
            for at in terms[..., :2].nonzero().tolist():
                there[*at] = moved(int(terms[*at]))
        self._send(_text(b"".join(entry(*call) for call in calls)), *sent)
        refusal = self._receive_text()
        returned = [np.frombuffer(self._receive(len(buffer)), np.uint8) for buffer in sent]
        self._receive_text()

        for kernel, arguments in calls:
            for out in filter(_has_memory, (arguments[at] for at in WRITTEN.get(kernel, (0,)))):
                for copy in memory.buffers, sent:
                    memory.view(copy, out)[...] = memory.view(returned, out)
        if not all(map(np.array_equal, sent, returned)):
            raise KernelFault(f"{names} wrote to an input, or between the rows of an output")
        if refusal:
            raise_refusal(refusal)

    def _send(self, *parts):
        with suppress(BrokenPipeError):  # the next read says why
            self._process.stdin.writelines(parts)
            self._process.stdin.flush()

    def _receive(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            code = self._process.wait(60)
            self._log.seek(0)
            raise KernelFault(f"the replayer ended with {code}\n{self._log.read().decode()}")
        return data

    def _receive_numbers(self, count):
        return struct.unpack(f"{count}q", self._receive(8 * count))

    def _receive_text(self):
        return self._receive(*self._receive_numbers(1))


class _Memory:
    """What tensors cover, from first element to last. Those that overlap share a buffer."""

    def __init__(self, tensors):
        self._starts, ends = [], []
        for start, end in sorted(map(_extent, tensors)):
            if ends and start < ends[-1]:
                ends[-1] = max(ends[-1], end)
            else:
                self._starts.append(start)
                ends.append(end)
        self.buffers = [
            np.frombuffer((ctypes.c_char * (end - start)).from_address(start), np.uint8)
            for start, end in zip(self._starts, ends, strict=True)
        ]

    def find(self, address):
        number = bisect.bisect(self._starts, address) - 1
        return number, address - self._starts[number]

    def view(self, buffers, tensor):
        """A tensor's bytes in a copy of the buffers."""
        (number, offset), size = self.find(tensor.data_ptr()), tensor.element_size()
        strides = *(stride * size for stride in tensor.stride()), 1
        return np.ndarray((*tensor.shape, size), np.uint8, buffers[number], offset, strides)


def _has_memory(argument):
    return isinstance(argument, Tensor) and argument.numel() > 0


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _numbers(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def _text(data):
    return _numbers(len(data)) + data
