"""Two hosts on one machine. Each has its own network, processes and shared memory. One cable joins
them, and there is no route out."""

import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.families.forked_command import enter

PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
_UNSHARE = "unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"
# Process 1 reaps orphans. It ends with its input, and the kernel then ends all the others.
_INIT = "mount -t tmpfs shm /dev/shm && ip link set lo up && trap '' CHLD && echo up && exec cat"
_NOT_A_USERS = "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "VLLM_ENABLE_V1_MULTIPROCESSING", "RAY_ADDRESS"


def why_no_nodes():
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"Nodes need {', '.join(missing)}. Install iproute2 and util-linux."
    command = [*_UNSHARE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    trial = subprocess.run(command, capture_output=True, text=True, timeout=30)
    if trial.returncode:
        return f"Nodes need the right to make namespaces and a veth pair: {trial.stderr.strip()}"
    return None


def users_variables():
    kept = {name: value for name, value in os.environ.items() if name not in _NOT_A_USERS}
    logging = {"VLLM_LOGGING_LEVEL": "INFO", "RAY_DEDUP_LOGS": "0"}
    return kept | PRIVATE | logging | {"HCCL_EXEC_TIMEOUT": "60"}


def wait_for(condition, seconds, describe):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"After {seconds} s: {describe()}"
        time.sleep(0.1)


def _read_line(process, seconds):
    assert select.select([process.stdout], [], [], seconds)[0], f"{process.args} is silent"
    line = process.stdout.readline()
    assert line, f"{process.args} has ended"
    return line


@dataclass(frozen=True)
class Node:
    address: str
    init: int

    def command(self, *words):
        enter = "nsenter", f"--target={self.init}", "--net", "--pid", "--mount"
        return [*enter, f"--wd={Path.cwd()}", *map(str, words)]

    def run(self, *words, variables=None, seconds=60):
        options = {"env": users_variables() | (variables or {}), "timeout": seconds}
        result = subprocess.run(self.command(*words), capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr

    def connect(self, host, port):
        def connect():
            enter(self.init, "net")  # this thread alone
            return socket.create_connection((host, port), timeout=90)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(connect).result(100)

    def processes(self):
        """Those that live, by the ids that they have on this node."""
        own, found = Path(f"/proc/{self.init}/ns/pid").readlink(), {}
        for pid in {*psutil.pids()} - {self.init}:
            with suppress(OSError, psutil.Error):
                process, folder = psutil.Process(pid), Path(f"/proc/{pid}")
                if (folder / "ns/pid").readlink() == own and process.status() != "zombie":
                    ids = re.search(r"NSpid:.*\s(\d+)\n", (folder / "status").read_text())
                    found[int(ids[1])] = process
        return found


@contextmanager
def _node(address):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*_UNSHARE, "bash", "-c", _INIT], **pipes) as holder:
        try:
            _read_line(holder, 30)
            yield Node(address, psutil.Process(holder.pid).children()[0].pid)
        finally:
            holder.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                holder.wait(30)
            holder.kill()


@contextmanager
def two_nodes():
    with ExitStack() as stack:
        nodes = [stack.enter_context(_node(f"10.77.0.{number}")) for number in (1, 2)]
        # The ends have different names, so that a name copied from the other node fails.
        cable = "link", "add", "cable0", "type", "veth", "peer", "name", "cable1"
        enter = "nsenter", f"--target={nodes[0].init}", "--net"
        subprocess.run([*enter, "ip", *cable, "netns", str(nodes[1].init)], check=True, timeout=30)
        for number, node in enumerate(nodes):
            node.run("ip", "address", "add", f"{node.address}/24", "dev", f"cable{number}")
            node.run("ip", "link", "set", f"cable{number}", "up")
        yield nodes


class Commands:
    """Runs `vllm` on nodes, through `forked_command.py`."""

    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.families.forked_command"],
            env=users_variables() | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, node, words, log, variables):
        """Its exit code will be in the file of the log's name with the suffix .code."""
        job = {"init": node.init, "words": words, "log": str(log), "variables": variables}
        print(json.dumps(job), file=self._server.stdin, flush=True)
        while _read_line(self._server, 120) != "started\n":
            pass

    def close(self):
        self._server.kill()
        self._server.communicate(timeout=30)
