"""The HCCL calls that csrc/simulator/hccl.cpp forwards. Every argument is an integer."""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import count
from uuid import uuid4

import torch
from torch import Tensor

from vllm_cann.simulator.deadlocks import Detector
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.links import Link, Parcel, new_root
from vllm_cann.simulator.memory import HOST, on_host
from vllm_cann.simulator.runtime import Runtime
from vllm_cann.simulator.streams import Exchange, Task, Use

_UNSET, _DEFAULT_MEGABYTES = 2**32 - 1, 200
_TYPES = {
    **{0: torch.int8, 1: torch.int16, 2: torch.int32, 3: torch.float16},
    **{4: torch.float32, 5: torch.int64, 7: torch.uint8, 11: torch.bfloat16},
}
_Fold = Callable[[Tensor, Tensor], Tensor]
_FOLDS: dict[int, tuple[str, _Fold]] = {
    0: ("sum", torch.add),
    1: ("product", torch.mul),
    2: ("max", torch.maximum),
    3: ("min", torch.minimum),
}
_Spans = dict[int, range]  # by rank
_NONE = range(0)


@dataclass(eq=False)
class Communicator:
    name: str
    link: Link
    device: int
    buffer: range  # half to send from, and half to receive in
    is_for_mc2: bool | None = None  # until its first call

    def claim(self, for_mc2: bool) -> None:
        require(
            self.is_for_mc2 in (None, for_mc2),
            "MC2 needs a process group of its own, which no other collective uses",
            Source.PRACTICE,
        )
        self.is_for_mc2 = for_mc2


class Hccl:
    """Its methods are called without the runtime's lock, since `create` waits for other ranks."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._chip = runtime, runtime.chip
        self._communicators: dict[int, Communicator] = {}
        self._handles = count(1)

    @cached_property
    def _detector(self) -> Detector:
        return Detector(self._runtime.timeline)

    def named(self, name: str) -> Communicator:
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
        require(megabytes > 0, "HCCL's buffer must be 1 MB or more", Source.CANN)
        root, length = ctypes.string_at(info).decode(), 2 * megabytes * 2**20
        with self._runtime.lock:
            start = self._runtime.memory.allocate(device, length)
        title = ctypes.string_at(name).decode() or root.rpartition(" ")[2]
        has_peers = size > 1 and not self._runtime.is_dry
        try:
            place = self._detector.place if has_peers else ""
            link = Link(root if has_peers else None, rank, size, title, place)
        except BaseException:
            with self._runtime.lock:
                self._runtime.memory.free(start)
            raise
        if has_peers:
            with self._runtime.lock:
                self._detector.links.add(link)
        handle = ctypes.c_int64.from_address(out).value = next(self._handles)
        self._communicators[handle] = Communicator(
            title, link, device, range(start, start + length)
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

    # Collectives. Each says which memory goes to each rank, and where each rank's data lands.

    def all_reduce(
        self, stream: int, handle: int, source: int, target: int, length: int, code: int, op: int
    ) -> None:
        dtype, ranks = self._reducible(code, op), self._ranks(handle)
        sends = dict.fromkeys(ranks, _span(source, length, dtype))
        receives = dict.fromkeys(ranks, _span(target, length, dtype))
        terms = f"all_reduce ({_FOLDS[op][0]}) of {_amount(length, dtype)}"
        sent = 2 * (len(ranks) - 1) * length * dtype.itemsize // len(ranks)
        self._submit(stream, handle, "all_reduce", terms, sends, receives, sent, (dtype, op))

    def reduce_scatter(
        self, stream: int, handle: int, source: int, target: int, length: int, code: int, op: int
    ) -> None:
        dtype, ranks = self._reducible(code, op), self._ranks(handle)
        sends = _parts(source, length, dtype, ranks)
        receives = dict.fromkeys(ranks, _span(target, length, dtype))
        terms = f"reduce_scatter ({_FOLDS[op][0]}) to {_amount(length, dtype)}"
        self._submit(stream, handle, "reduce_scatter", terms, sends, receives, None, (dtype, op))

    def all_gather(
        self, stream: int, handle: int, source: int, target: int, length: int, code: int
    ) -> None:
        dtype, ranks = self._type(code), self._ranks(handle)
        sends = dict.fromkeys(ranks, _span(source, length, dtype))
        receives = _parts(target, length, dtype, ranks)
        terms = f"all_gather of {_amount(length, dtype)}"
        self._submit(stream, handle, "all_gather", terms, sends, receives)

    def broadcast(
        self, stream: int, handle: int, data: int, length: int, code: int, root: int
    ) -> None:
        require(
            self._chip.name != "310p",
            f"The {self._chip} has no broadcast; build it from all_gather",
            Source.PRACTICE,
        )
        dtype, link = self._type(code), self._communicators[handle].link
        require(root < link.size, "The root must be a rank of the group", Source.CANN)
        span, others = _span(data, length, dtype), set(range(link.size)) - {link.rank}
        sends = dict.fromkeys(others, span if link.rank == root else _NONE)
        receives = {peer: span if peer == root else _NONE for peer in others}
        terms = f"broadcast of {_amount(length, dtype)} from rank {root}"
        is_last = (link.rank + 1) % link.size == root  # in the ring, so it passes nothing on
        self._submit(stream, handle, "broadcast", terms, sends, receives, len(span) * (not is_last))

    def all_to_all(
        self,
        stream: int,
        handle: int,
        source: int,
        sent: int,
        sent_code: int,
        target: int,
        wanted: int,
        wanted_code: int,
    ) -> None:
        dtype, ranks = self._one_type(sent_code, wanted_code), self._ranks(handle)
        sends, receives = _parts(source, sent, dtype, ranks), _parts(target, wanted, dtype, ranks)
        terms = f"all_to_all of {_amount(sent, dtype)} a rank"
        self._submit(stream, handle, "all_to_all", terms, sends, receives)
        if self._runtime.is_dry and dtype == torch.int32:  # counts, which every rank has alike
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
        sent: int,
        sent_at: int,
        sent_code: int,
        target: int,
        wanted: int,
        wanted_at: int,
        wanted_code: int,
    ) -> None:
        dtype, ranks = self._one_type(sent_code, wanted_code), self._ranks(handle)
        read = (ctypes.c_int64 * len(ranks)).from_address
        sends, receives = (
            {p: _span(base + read(at)[p] * dtype.itemsize, read(sizes)[p], dtype) for p in ranks}
            for base, sizes, at in ((source, sent, sent_at), (target, wanted, wanted_at))
        )
        terms = f"all_to_all with splits of {_word(dtype)}"
        self._submit(stream, handle, "all_to_all", terms, sends, receives, tells_sizes=True)

    def send(self, stream: int, handle: int, data: int, length: int, code: int, peer: int) -> None:
        terms, span = self._pair(handle, data, length, code, peer)
        self._submit(stream, handle, "send", terms, {peer: span}, {peer: _NONE}, tells_sizes=True)

    def recv(self, stream: int, handle: int, data: int, length: int, code: int, peer: int) -> None:
        terms, span = self._pair(handle, data, length, code, peer)
        self._submit(stream, handle, "recv", terms, {peer: _NONE}, {peer: span}, tells_sizes=True)

    def _pair(self, handle: int, data: int, length: int, code: int, peer: int) -> tuple[str, range]:
        link, dtype = self._communicators[handle].link, self._type(code)
        require(link.rank != peer < link.size, "A peer is another rank of the group", Source.CANN)
        return f"send/recv of {_word(dtype)}", _span(data, length, dtype)

    def _submit(
        self,
        stream: int,
        handle: int,
        name: str,
        terms: str,
        sends: _Spans,
        receives: _Spans,
        sent: int | None = None,
        fold: tuple[torch.dtype, int] | None = None,
        tells_sizes: bool = False,
    ) -> None:
        comm, blanks = self._communicators[handle], {}
        comm.claim(for_mc2=False)
        for peer in sends:
            call, size, wanted = terms, len(sends[peer]), len(receives[peer])
            if tells_sizes:
                call += f" (sending {size} bytes to rank {peer}, receiving {wanted})"
            require(
                peer != comm.link.rank or size == wanted,
                f"{call}: a rank must receive from itself what it sends to itself",
                Source.CANN,
            )
            blanks[peer] = Parcel(call, terms, wanted=wanted)
        if sent is None:
            sent = sum(len(span) for peer, span in sends.items() if peer != comm.link.rank)
        uses = {Use(span, False) for span in sends.values() if span}
        uses |= {Use(span, True) for span in receives.values() if span}
        check = partial(self._require_on_device, name, comm.device, [*uses])

        def pack() -> tuple[dict[int, Parcel], int]:
            check()
            data = {span: ctypes.string_at(span.start, len(span)) for span in {*sends.values()}}
            return {p: blank._replace(data=data[sends[p]]) for p, blank in blanks.items()}, 0

        def unpack(arrived: dict[int, bytes]) -> None:
            check()
            if fold:
                arrived = {comm.link.rank: _folded([*arrived.values()], *fold)}
            for peer, data in arrived.items():
                ctypes.memmove(receives[peer].start, data, len(data))

        with self._runtime.lock:
            check()
            if not self._runtime.is_dry:
                exchange = Exchange(name, [*uses], comm.link, [*blanks], pack, unpack, sent)
                self._runtime.submit(stream, exchange)

    def _require_on_device(self, name: str, device: int, uses: list[Use]) -> None:
        for span, *_ in uses:
            found = self._runtime.memory.device_of(span.start, len(span))
            require(found not in (None, HOST), f"{name} uses freed or host memory", Source.CANN)
            require(found == device, f"{name} uses another device's memory", Source.CANN)

    def _ranks(self, handle: int) -> range:
        return range(self._communicators[handle].link.size)

    def _type(self, code: int) -> torch.dtype:
        require(code in _TYPES, f"HCCL's type {code} is not modelled", Source.ASSUMED)
        has_type = _TYPES[code] != torch.bfloat16 or "bfloat16" in self._chip.dtypes
        require(has_type, f"The {self._chip} lacks bfloat16", Source.DOCS)
        return _TYPES[code]

    def _one_type(self, sent_code: int, wanted_code: int) -> torch.dtype:
        require(sent_code == wanted_code, "all_to_all needs one type on both sides", Source.CANN)
        return self._type(sent_code)

    def _reducible(self, code: int, op: int) -> torch.dtype:
        dtype = self._type(code)
        require(op in _FOLDS, "HCCL reduces by sum, product, max or min", Source.WHEEL)
        require(dtype != torch.uint8, "HCCL does not reduce uint8", Source.WHEEL)
        require(
            dtype != torch.int64 or self._chip.name != "310p",
            f"The {self._chip} does not reduce int64; use all_gather and sum",
            Source.PRACTICE,
        )
        return dtype


def _span(start: int, length: int, dtype: torch.dtype) -> range:
    return range(start, start + length * dtype.itemsize)


def _parts(start: int, length: int, dtype: torch.dtype, ranks: range) -> _Spans:
    return {p: _span(start + p * length * dtype.itemsize, length, dtype) for p in ranks}


def _word(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _amount(length: int, dtype: torch.dtype) -> str:
    return f"{length} {_word(dtype)}"


def _folded(parts: list[bytes], dtype: torch.dtype, op: int) -> bytes:
    """In the ranks' order, so that all get the same bits."""
    if not parts[0]:
        return b""
    with on_host():
        wide = torch.float32 if dtype.is_floating_point else dtype
        values = (torch.frombuffer(bytearray(part), dtype=dtype).to(wide) for part in parts)
        return reduce(_FOLDS[op][1], values).to(dtype).view(torch.uint8).numpy().tobytes()


def _store_text(address: int, text: str) -> None:
    ctypes.memmove(address, text.encode() + b"\0", len(text.encode()) + 1)
