"""Ending a worker when another rank is gone.

vLLM watches only the workers that one process has started. Those of other nodes and other DP ranks
would wait in a collective, or for a step that never comes. So each rank keeps an idle connection
to rank 0, which the kernel closes however a process ends.
"""

import os
import selectors
import socket
import threading
from contextlib import suppress
from typing import Any

from vllm import envs
from vllm.config import ParallelConfig
from vllm.distributed import get_world_group
from vllm.logger import init_logger

from vllm_cann.errors import LaunchError
from vllm_cann.parallel.messages import gather_texts
from vllm_cann.process import launcher
from vllm_cann.settings.network import own_address

logger = init_logger("vllm.cann")

_CONNECT_SECONDS, _POLL_SECONDS = 60, 3
_GRACE_SECONDS = 5  # in an orderly end, for this worker's own turn to come
# A host that loses power or its cable closes nothing. This notices in 20 s.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 3, socket.TCP_KEEPCNT: 5}
_DIED, _LEFT = "died or been cut off", "shut down"


def needs_lifeline(parallel: ParallelConfig) -> bool:
    executor = parallel.distributed_executor_backend
    is_users_process = executor == "external_launcher" or (
        executor == "uni" and not envs.VLLM_ENABLE_V1_MULTIPROCESSING
    )
    is_watched_by_ray = parallel.use_ray and parallel.data_parallel_size == 1
    return get_world_group().world_size > 1 and not (is_users_process or is_watched_by_ray)


class Lifeline:
    """Every rank makes its own at the same time."""

    def __init__(self, parallel: ParallelConfig) -> None:
        world, address = get_world_group(), own_address(parallel)
        self._rank, self._is_closed = world.rank, threading.Event()
        self._launcher = launcher()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.socket(family) as end:
            end.settimeout(_CONNECT_SECONDS)
            end.bind((address, 0))
            if self._rank == 0:
                end.listen(world.world_size)
            own = "{} {} {}".format(*end.getsockname()[:2], os.getpid())
            places = [text.split() for text in gather_texts(own, world)]
            self._names = [f"process {pid} on {host}" for host, _, pid in places]
            self._peers = self._connect(end, [(host, int(port)) for host, port, _ in places])
        for peer in self._peers:
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                peer.setsockopt(socket.IPPROTO_TCP, option, value)
        threading.Thread(target=self._watch, name="lifeline", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()
        self._tell(self._rank, _LEFT)

    def _connect(self, end: socket.socket, places: list[Any]) -> dict[socket.socket, int]:
        peers: dict[socket.socket, int] = {}
        try:
            if self._rank:
                end.connect(places[0])
                return {end.dup(): 0}
            while len(peers) < len(places) - 1:
                peer, place = end.accept()
                if place[:2] in places:
                    peers[peer] = places.index(place[:2])
                else:
                    peer.close()
        except OSError as error:
            raise LaunchError(
                f"Not every rank reaches rank 0 at {places[0][0]} ({error}). Let the nodes reach "
                "each other on all ports, or set VLLM_HOST_IP on each to an address that they can."
            ) from None
        return peers

    def _watch(self) -> None:
        if (loss := self._await_loss()) is None:
            return
        rank, fate = loss
        self._tell(rank, fate)
        if self._is_closed.wait(_GRACE_SECONDS if fate == _LEFT else 0):
            return
        logger.error(
            "Rank %d (%s) has %s, so rank %d stops too. Look for the cause in that node's log, or "
            "in dmesg if it ran out of memory. Then start all nodes again.",
            *(rank, self._names[rank], fate, self._rank),
        )
        os._exit(1)  # the main thread may be in a collective, where no exception reaches it

    def _await_loss(self) -> tuple[int, str] | None:
        with selectors.DefaultSelector() as selector:
            for peer in self._peers:
                selector.register(peer, selectors.EVENT_READ, peer)
            while not self._is_closed.is_set():
                if self._launcher and not launcher():  # vLLM's engine core would live on
                    self._end_as_orphan()
                for key, _ in selector.select(timeout=_POLL_SECONDS):
                    with suppress(OSError, ValueError):
                        rank, fate = key.data.recv(64).decode().partition("\n")[0].split(" ", 1)
                        return int(rank), fate
                    return self._peers[key.data], _DIED
        return None

    def _end_as_orphan(self) -> None:
        if not self._is_closed.wait(_GRACE_SECONDS):
            logger.error(
                "The server (process %d) or its engine core has died, so rank %d stops too. Stop a "
                "server with SIGTERM, and look in dmesg if it ran out of memory.",
                *(self._launcher, self._rank),
            )
            os._exit(1)

    def _tell(self, rank: int, fate: str) -> None:
        for peer in self._peers:
            with suppress(OSError):
                peer.sendall(f"{rank} {fate}\n".encode())
