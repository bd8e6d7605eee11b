"""Runs `vllm-cann check` in forks of a process that has imported vLLM for one chip."""

import json
import os
import shlex
import subprocess
import sys
from importlib import import_module
from itertools import takewhile
from pathlib import Path

from tests.check.architectures import save_those_in

_AS_FOR_USERS = {"HF_HUB_OFFLINE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


class Checker:
    def __init__(self, folder):
        self._folder, self._servers = folder, {}

    def __call__(self, soc, devices, launch, *options):
        """The exit code and the report, for a launch's variables, model and flags as in a shell."""
        code, output = self.run(soc, devices, launch, "--json", *options)
        return code, json.loads(output)

    def run(self, soc, devices, launch, *options):
        save_those_in(launch, self._folder)
        words = shlex.split(launch)
        variables = dict(word.split("=", 1) for word in takewhile(_is_variable, words))
        words = ["--soc", soc, "--devices", str(devices), *options, "--", *words[len(variables) :]]
        if soc not in self._servers:
            self._servers[soc] = subprocess.Popen(
                [sys.executable, "-m", __name__, self._folder],
                env=os.environ | _AS_FOR_USERS | {"VLLM_CANN_DEVICE": f"sim-{soc}"},
                **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True},
            )
        server = self._servers[soc]
        print(json.dumps([words, variables]), file=server.stdin, flush=True)
        code = next(int(line.split()[1]) for line in server.stdout if line.startswith("ended "))
        return code, (self._folder / "output").read_text()

    def close(self):
        for server in self._servers.values():
            server.kill()
            server.communicate(timeout=60)


def _is_variable(word):
    return "=" in word and word.partition("=")[0].isupper()


def _serve(folder):
    from vllm_cann.cli import main
    from vllm_cann.process import end_with_parent

    import_module("vllm_cann.check.suggest")
    os.chdir(folder)
    for line in sys.stdin:
        words, variables = json.loads(line)
        if not (child := os.fork()):
            end_with_parent(9)
            os.environ.update(variables)
            sys.argv[1:] = "check", *words
            with Path("output").open("w") as output:
                os.dup2(output.fileno(), 1)
            code = main()
            sys.stdout.flush()
            os._exit(code)
        print("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
