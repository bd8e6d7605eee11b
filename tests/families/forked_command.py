"""For each line of input, runs the `vllm` command on a node, without importing vLLM again. Unlike a
child of multiprocessing's fork server, the command is a main process and exits as one."""

import ctypes
import json
import os
import sys
from importlib import import_module
from pathlib import Path


def enter(init, *kinds):
    folder, setns = Path.cwd(), ctypes.CDLL(None, use_errno=True).setns
    for kind in kinds:
        with Path(f"/proc/{init}/ns/{kind}").open() as namespace:
            if setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"Cannot enter the {kind} namespace")
    os.chdir(folder)


def _become(job):
    """Returns in the command's process. Only a child can enter a namespace of processes."""
    log = Path(job["log"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    enter(job["init"], "net", "pid", "mnt")
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])  # it ends with its node
        log.with_suffix(".code").write_text(str(code))
        os._exit(0)
    os.setsid()
    os.environ.update(job["variables"])
    sys.argv[:] = "vllm", *job["words"]


def _main():
    import_module("benchmarks.preloaded")
    from vllm.entrypoints.cli.main import main

    from tests.engines import import_model

    for line in sys.stdin:
        job = json.loads(line)
        Path(job["log"]).touch()
        sys.stdout.flush()
        if not os.fork():
            _become(job)
            import_model(job["words"][1], ["speculative_config"] * ("-sc" in job["words"]))
            return main()
        print("started", flush=True)
    return None


if __name__ == "__main__":
    _main()
