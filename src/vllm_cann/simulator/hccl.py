"""The HCCL calls that csrc/simulator/hccl.cpp forwards. Every argument is an integer."""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import count
from uuid import uuid4

import torch
from torch import Tensor

from vllm_cann.simulator.deadlocks import DeadlockDetector
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.links import HcclLink, Message, new_root
from vllm_cann.simulator.memory import HOST, on_host
from vllm_cann.simulator.runtime import Runtime
from vllm_cann.simulator.streams import CollectiveTask, MemoryAccess, Task

_UNSET = 2**32 - 1
_DEFAULT_MEGABYTES = 200
_TYPES = {
    0: torch.int8,
    1: torch.int16,
    2: torch.int32,
    3: torch.float16,
    4: torch.float32,
    5: torch.int64,
    7: torch.uint8,
    11: torch.bfloat16,
}
_ReduceFn = Callable[[Tensor, Tensor], Tensor]
_REDUCE_OPS: dict[int, tuple[str, _ReduceFn]] = {
    0: ("sum", torch.add),
    1: ("product", torch.mul),
    2: ("max", torch.maximum),
    3: ("min", torch.minimum),
}
_Spans = dict[int, range]  # by rank
_EMPTY = range(0)
_MAX_RANKS_ON_310P = {"all_to_all": 4, "all_gather": 32, "reduce_scatter": 32}


@dataclass(eq=False)
class Communicator:
    name: str
    link: HcclLink
    device: int
    buffer: range  # half to send from, and half to receive in
    is_for_mc2: bool | None = None  # None until the first call
    # Numbers the graphs that use it, by their ids. All ranks capture those in the same order.
    captures: dict[int, int] = field(default_factory=dict)

    def claim(self, for_mc2: bool) -> None:
        require(
            self.is_for_mc2 in (None, for_mc2),
            "MC2 needs a process group of its own, which no other collective uses",
            Source.PRACTICE,
        )
        self.is_for_mc2 = for_mc2


class Hccl:
    """The HCCL calls. They run without the runtime's lock, as `create` waits for other ranks."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._chip = runtime.chip
        self._communicators: dict[int, Communicator] = {}
        self._handles = count(1)

    @cached_property
    def _detector(self) -> DeadlockDetector:
        return DeadlockDetector(self._runtime.timeline)

    def by_name(self, name: str) -> Communicator:
        found = [comm for comm in self._communicators.values() if comm.name == name]
        require(found, f"no communicator is named {name!r}; use get_hccl_comm_name", Source.DOCS)
        return found[-1]

    # Communicators

    def root_info(self, out: int) -> None:
        _store_text(out, uuid4().hex if self._runtime.is_dry else new_root())

    def create(
        self, device: int, size: int, info: int, rank: int, megabytes: int, name: int, out: int
    ) -> None:
        if megabytes == _UNSET:
            megabytes = int(os.environ.get("HCCL_BUFFSIZE", _DEFAULT_MEGABYTES))
        require(
            megabytes > 0, "HCCL's buffer must be 1 MB or more; raise HCCL_BUFFSIZE", Source.CANN
        )
        root = ctypes.string_at(info).decode()
        length = 2 * megabytes * 2**20
        with self._runtime.lock:
            start = self._runtime.memory.allocate(device, length)
        comm_name = ctypes.string_at(name).decode() or root.rpartition(" ")[2]
        has_peers = size > 1 and not self._runtime.is_dry
        try:
            detector_address = self._detector.address if has_peers else ""
            link = HcclLink(root if has_peers else None, rank, size, comm_name, detector_address)
            self._require_reachable(link)
        except BaseException:
            with self._runtime.lock:
                self._runtime.memory.free(start)
            raise
        if has_peers:
            with self._runtime.lock:
                self._detector.links.add(link)
        handle = ctypes.c_int64.from_address(out).value = next(self._handles)
        self._communicators[handle] = Communicator(
            comm_name, link, device, range(start, start + length)
        )

    def _require_reachable(self, link: HcclLink) -> None:
        hosts = sorted({address.partition(" ")[0] for address in link.addresses})
        is_reachable = len(hosts) == 1 or self._chip.name != "310p"
        if not is_reachable:
            link.close()
        require(
            is_reachable,
            f"HCCL on the {self._chip} works within one host, but the ranks are on {hosts}",
            Source.CANN,
        )

    def name(self, handle: int, out: int) -> None:
        _store_text(out, self._communicators[handle].name)

    def destroy(self, handle: int) -> None:
        comm = self._communicators.pop(handle)
        with self._runtime.lock:
            self._runtime.timeline.run()
            self._runtime.memory.free(comm.buffer.start)
            comm.link.close()
            if comm.link.key:
                self._detector.links.remove(comm.link)

    # Collectives. Each lists the memory that is sent to and received from each rank.

    def all_reduce(
        self,
        stream: int,
        handle: int,
        source: int,
        target: int,
        length: int,
        dtype_code: int,
        op: int,
    ) -> None:
        dtype = self._reducible_dtype(dtype_code, op)
        ranks = self._ranks(handle)
        sends = dict.fromkeys(ranks, _span(source, length, dtype))
        receives = dict.fromkeys(ranks, _span(target, length, dtype))
        signature = f"all_reduce ({_REDUCE_OPS[op][0]}) of {_describe_size(length, dtype)}"
        sent = 2 * (len(ranks) - 1) * length * dtype.itemsize // len(ranks)
        self._submit(stream, handle, "all_reduce", signature, sends, receives, sent, (dtype, op))

    def reduce_scatter(
        self,
        stream: int,
        handle: int,
        source: int,
        target: int,
        length: int,
        dtype_code: int,
        op: int,
    ) -> None:
        dtype = self._reducible_dtype(dtype_code, op)
        ranks = self._ranks(handle)
        sends = _split_by_rank(source, length, dtype, ranks)
        receives = dict.fromkeys(ranks, _span(target, length, dtype))
        signature = f"reduce_scatter ({_REDUCE_OPS[op][0]}) to {_describe_size(length, dtype)}"
        self._submit(
            stream, handle, "reduce_scatter", signature, sends, receives, None, (dtype, op)
        )

    def all_gather(
        self, stream: int, handle: int, source: int, target: int, length: int, dtype_code: int
    ) -> None:
        dtype = self._dtype(dtype_code)
        ranks = self._ranks(handle)
        sends = dict.fromkeys(ranks, _span(source, length, dtype))
        receives = _split_by_rank(target, length, dtype, ranks)
        signature = f"all_gather of {_describe_size(length, dtype)}"
        self._submit(stream, handle, "all_gather", signature, sends, receives)

    def broadcast(
        self, stream: int, handle: int, data: int, length: int, dtype_code: int, root: int
    ) -> None:
        require(
            self._chip.name != "310p",
            f"The {self._chip} has no broadcast; build it from all_gather",
            Source.PRACTICE,
        )
        dtype = self._dtype(dtype_code)
        link = self._communicators[handle].link
        require(
            root < link.size,
            f"The root must be a rank of the group of {link.size}, not {root}",
            Source.CANN,
        )
        span = _span(data, length, dtype)
        others = set(range(link.size)) - {link.rank}
        sends = dict.fromkeys(others, span if link.rank == root else _EMPTY)
        receives = {peer: span if peer == root else _EMPTY for peer in others}
        signature = f"broadcast of {_describe_size(length, dtype)} from rank {root}"
        # The last rank of the ring forwards nothing.
        is_last = (link.rank + 1) % link.size == root
        self._submit(
            stream, handle, "broadcast", signature, sends, receives, len(span) * (not is_last)
        )

    def all_to_all(
        self,
        stream: int,
        handle: int,
        source: int,
        send_count: int,
        send_dtype_code: int,
        target: int,
        recv_count: int,
        recv_dtype_code: int,
    ) -> None:
        dtype = self._common_dtype(send_dtype_code, recv_dtype_code)
        ranks = self._ranks(handle)
        sends = _split_by_rank(source, send_count, dtype, ranks)
        receives = _split_by_rank(target, recv_count, dtype, ranks)
        signature = f"all_to_all of {_describe_size(send_count, dtype)} a rank"
        self._submit(stream, handle, "all_to_all", signature, sends, receives)
        if self._runtime.is_dry and dtype == torch.int32:  # token counts, equal on all ranks
            own = sends[self._communicators[handle].link.rank]
            with self._runtime.lock:
                for span in receives.values():
                    copy = partial(ctypes.memmove, span.start, own.start, len(own))
                    self._runtime.submit(stream, Task("all_to_all", copy))

    def all_to_all_uneven(
        self,
        stream: int,
        handle: int,
        source: int,
        send_counts: int,
        send_offsets: int,
        send_dtype_code: int,
        target: int,
        recv_counts: int,
        recv_offsets: int,
        recv_dtype_code: int,
    ) -> None:
        dtype = self._common_dtype(send_dtype_code, recv_dtype_code)
        ranks = self._ranks(handle)
        read = (ctypes.c_int64 * len(ranks)).from_address
        sends, receives = (
            {
                p: _span(base + read(offsets)[p] * dtype.itemsize, read(sizes)[p], dtype)
                for p in ranks
            }
            for base, sizes, offsets in (
                (source, send_counts, send_offsets),
                (target, recv_counts, recv_offsets),
            )
        )
        signature = f"all_to_all with splits of {_dtype_name(dtype)}"
        self._submit(stream, handle, "all_to_all", signature, sends, receives, describe_sizes=True)

    def send(
        self, stream: int, handle: int, data: int, length: int, dtype_code: int, peer: int
    ) -> None:
        signature, span = self._point_to_point(handle, data, length, dtype_code, peer)
        self._submit(
            stream, handle, "send", signature, {peer: span}, {peer: _EMPTY}, describe_sizes=True
        )

    def recv(
        self, stream: int, handle: int, data: int, length: int, dtype_code: int, peer: int
    ) -> None:
        signature, span = self._point_to_point(handle, data, length, dtype_code, peer)
        self._submit(
            stream, handle, "recv", signature, {peer: _EMPTY}, {peer: span}, describe_sizes=True
        )

    def _point_to_point(
        self, handle: int, data: int, length: int, dtype_code: int, peer: int
    ) -> tuple[str, range]:
        link = self._communicators[handle].link
        dtype = self._dtype(dtype_code)
        require(
            link.rank != peer < link.size,
            f"The peer must be another rank of the group of {link.size}, not {peer}",
            Source.CANN,
        )
        return f"send/recv of {_dtype_name(dtype)}", _span(data, length, dtype)

    def _submit(
        self,
        stream: int,
        handle: int,
        name: str,
        signature: str,
        sends: _Spans,
        receives: _Spans,
        bytes_sent: int | None = None,
        reduction: tuple[torch.dtype, int] | None = None,
        describe_sizes: bool = False,
    ) -> None:
        comm = self._communicators[handle]
        headers = {}
        comm.claim(for_mc2=False)
        if self._chip.name == "310p" and (most := _MAX_RANKS_ON_310P.get(name)):
            require(
                comm.link.size <= most,
                f"{name} on the {self._chip} reaches {most} ranks, not {comm.link.size}",
                Source.CANN,
            )
        # HCCL pairs a captured call only with those of the same capture, even if others are equal.
        if graph := self._runtime.graph_of(stream):
            number = comm.captures.setdefault(graph.id, len(comm.captures) + 1)
            signature += f" from capture {number}"
        for peer in sends:
            call = signature
            size = len(sends[peer])
            expected_size = len(receives[peer])
            if describe_sizes:
                call += f" (sending {size} bytes to rank {peer}, receiving {expected_size})"
            require(
                peer != comm.link.rank or size == expected_size,
                f"{call}: a rank must receive from itself what it sends to itself",
                Source.CANN,
            )
            headers[peer] = Message(call, signature, expected_size=expected_size)
        if bytes_sent is None:
            bytes_sent = sum(len(span) for peer, span in sends.items() if peer != comm.link.rank)
        accesses = {MemoryAccess(span, False) for span in sends.values() if span}
        accesses |= {MemoryAccess(span, True) for span in receives.values() if span}
        check = partial(self._require_on_device, name, comm.device, [*accesses])

        def pack() -> tuple[dict[int, Message], int]:
            check()
            data = {span: ctypes.string_at(span.start, len(span)) for span in {*sends.values()}}
            messages = {p: header._replace(data=data[sends[p]]) for p, header in headers.items()}
            return messages, 0

        def unpack(arrived: dict[int, bytes]) -> None:
            check()
            if reduction:
                arrived = {comm.link.rank: _reduce_bytes([*arrived.values()], *reduction)}
            for peer, data in arrived.items():
                ctypes.memmove(receives[peer].start, data, len(data))

        with self._runtime.lock:
            check()
            if not self._runtime.is_dry:
                collective = CollectiveTask(
                    name, [*accesses], comm.link, [*headers], pack, unpack, bytes_sent
                )
                self._runtime.submit(stream, collective)

    def _require_on_device(self, name: str, device: int, accesses: list[MemoryAccess]) -> None:
        for span, *_ in accesses:
            found = self._runtime.memory.device_of(span.start, len(span))
            require(found not in (None, HOST), f"{name} uses freed or host memory", Source.CANN)
            require(found == device, f"{name} uses another device's memory", Source.CANN)

    def _ranks(self, handle: int) -> range:
        return range(self._communicators[handle].link.size)

    def _dtype(self, dtype_code: int) -> torch.dtype:
        require(dtype_code in _TYPES, f"HCCL's type {dtype_code} is not modelled", Source.ASSUMED)
        has_type = _TYPES[dtype_code] != torch.bfloat16 or "bfloat16" in self._chip.dtypes
        require(has_type, f"The {self._chip} lacks bfloat16", Source.DOCS)
        return _TYPES[dtype_code]

    def _common_dtype(self, send_dtype_code: int, recv_dtype_code: int) -> torch.dtype:
        require(
            send_dtype_code == recv_dtype_code,
            "all_to_all needs one type on both sides",
            Source.CANN,
        )
        return self._dtype(send_dtype_code)

    def _reducible_dtype(self, dtype_code: int, op: int) -> torch.dtype:
        dtype = self._dtype(dtype_code)
        require(op in _REDUCE_OPS, "HCCL reduces by sum, product, max or min", Source.WHEEL)
        require(dtype != torch.uint8, "HCCL does not reduce uint8", Source.WHEEL)
        require(
            dtype != torch.int64 or self._chip.name != "310p",
            f"The {self._chip} does not reduce int64; use all_gather and sum",
            Source.PRACTICE,
        )
        return dtype


def _span(start: int, length: int, dtype: torch.dtype) -> range:
    return range(start, start + length * dtype.itemsize)


def _split_by_rank(start: int, length: int, dtype: torch.dtype, ranks: range) -> _Spans:
    return {p: _span(start + p * length * dtype.itemsize, length, dtype) for p in ranks}


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe_size(length: int, dtype: torch.dtype) -> str:
    return f"{length} {_dtype_name(dtype)}"


def _reduce_bytes(parts: list[bytes], dtype: torch.dtype, op: int) -> bytes:
    """Reduce in rank order, so that all ranks get the same bits."""
    if not parts[0]:
        return b""
    with on_host():
        sum_dtype = torch.float32 if dtype.is_floating_point else dtype
        values = (torch.frombuffer(bytearray(part), dtype=dtype).to(sum_dtype) for part in parts)
        return reduce(_REDUCE_OPS[op][1], values).to(dtype).view(torch.uint8).numpy().tobytes()


def _store_text(address: int, text: str) -> None:
    ctypes.memmove(address, text.encode() + b"\0", len(text.encode()) + 1)
