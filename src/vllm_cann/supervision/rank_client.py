"""Starts a worker's watchdog and connects it to rank 0's.

vLLM watches only the workers that one process started, and only for their death. Workers on other
nodes or DP ranks would wait forever, in a collective or for the next step.
"""

import multiprocessing
import os
import socket
from contextlib import suppress
from typing import Any

from vllm import envs
from vllm.config import ParallelConfig
from vllm.distributed import get_world_group

from vllm_cann.config import Settings
from vllm_cann.config.network import own_address
from vllm_cann.distributed.messages import gather_texts
from vllm_cann.errors import LaunchError
from vllm_cann.supervision import activity, rank_watchdog, watchdogs
from vllm_cann.supervision.launch_watchdog import watch_launch

_CONNECT_SECONDS = 60


def needs_rank_watchdog(parallel: ParallelConfig) -> bool:
    """Whether the worker needs a watchdog. It does not if it is the user's own process."""
    is_engine_core = multiprocessing.current_process().name.startswith("EngineCore")
    return parallel.distributed_executor_backend != "uni" or is_engine_core


class RankWatchdogClient:
    """A worker's handle on its watchdog process. All ranks must construct it at the same time."""

    def __init__(self, parallel: ParallelConfig) -> None:
        self._watchdog = None
        limit = Settings.from_environment().stall_timeout
        if parallel.distributed_executor_backend == "external_launcher":
            # The ranks are the user's processes, which may end or pause at different times.
            watch_launch(limit, envs.VLLM_PROCESS_NAME_PREFIX, includes_self=True)
            return
        names, peers = _join(parallel)
        shared = activity.share()
        arguments = {
            "starter": os.getppid(),
            "engine": _engine_core(parallel),
            "rank": get_world_group().rank,
            "names": names,
            "peers": {rank: peer.fileno() for rank, peer in peers.items()},
            "activity": shared,
            "limit": limit,
            "is_on_ray": parallel.use_ray,
        }
        descriptors = [shared, *(peer.detach() for peer in peers.values())]
        self._watchdog = watchdogs.start(rank_watchdog.__name__, arguments, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    def close(self) -> None:
        if self._watchdog and self._watchdog.stdin:
            with suppress(OSError, ValueError), self._watchdog.stdin as pipe:
                pipe.write(rank_watchdog.GOODBYE)


def _engine_core(parallel: ParallelConfig) -> int | None:
    if parallel.distributed_executor_backend == "uni":
        return os.getpid()
    return None if parallel.use_ray else os.getppid()


def _join(parallel: ParallelConfig) -> tuple[list[str], dict[int, socket.socket]]:
    """Return every rank's name for messages, and this rank's connections by remote rank."""
    world = get_world_group()
    if world.world_size == 1:
        return [f"Rank 0 (process {os.getpid()})"], {}
    address = own_address(parallel)
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as end:
        end.settimeout(_CONNECT_SECONDS)
        end.bind((address, 0))
        if world.rank == 0:
            end.listen(world.world_size)
        host, port = end.getsockname()[:2]
        places = [text.split() for text in gather_texts(f"{host} {port} {os.getpid()}", world)]
        names = [f"Rank {at} (process {pid} on {host})" for at, (host, _, pid) in enumerate(places)]
        return names, _connect(world.rank, end, [(host, int(port)) for host, port, _ in places])


def _connect(rank: int, end: socket.socket, places: list[Any]) -> dict[int, socket.socket]:
    peers: dict[int, socket.socket] = {}
    try:
        if rank:
            end.connect(places[0])
            return {0: end.dup()}
        while len(peers) < len(places) - 1:
            peer, place = end.accept()
            if place[:2] in places:
                peers[places.index(place[:2])] = peer
            else:
                peer.close()
    except OSError as error:
        raise LaunchError(
            f"Not every rank reaches rank 0 at {places[0][0]} ({error}). Let the nodes reach each "
            "other on all ports, or set VLLM_HOST_IP on each node to an address that the others "
            "can reach."
        ) from None
    return peers
