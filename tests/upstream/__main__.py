"""Runs a selection of vLLM's own tests against the plugin on cpu."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.upstream import counting, source
from tests.upstream.models import folder_of, place_in_hub_cache, place_model
from tests.upstream.running import run_tests

HERE = Path(__file__).parent
SELECTION = tomllib.loads((HERE / "selection.toml").read_text())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.upstream", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SELECTION['suites'])}")
    parser.add_argument("-k", dest="only", help="as pytest's -k, to run part of a suite")
    arguments = parser.parse_args()
    for name in set(arguments.suites) - SELECTION["suites"].keys():
        parser.error(f"{name} is not a suite. Choose from {', '.join(SELECTION['suites'])}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers are ended

    with tempfile.TemporaryDirectory(prefix="vllm-upstream-") as name:
        folder = Path(name)
        try:
            packages = prepare(folder)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            sys.exit(f"Cannot prepare vLLM's tests: {error}")
        suites, is_sound = {}, True
        for suite in arguments.suites or SELECTION["suites"]:
            suites[suite], is_complete = run_suite(suite, arguments.only, folder, packages)
            is_sound &= is_complete and all(c != counting.FAILED for c, _ in suites[suite].values())
    print(f"\n{counting.table(suites)}")
    sys.exit(not is_sound)


def prepare(folder):
    """Fill the folder that tests run in. Returns that of the extra packages."""
    tests = source.fetch_tests(SELECTION["version"], SELECTION["sha256"])
    packages = source.install(SELECTION["packages"])
    shutil.copytree(tests, folder, dirs_exist_ok=True)
    for model, names in SELECTION["models"].items():
        files = folder_of(model)
        for name in names:
            place_model(files, folder / name, SELECTION["settings"].get(name, {}))
    for lesson in map(dict, SELECTION["adapters"]["trained"]):
        names = lesson.pop("names")
        files = trained(SELECTION["adapters"]["base"], lesson, packages)
        for name in names:
            place_model(files, folder / name, {})
            place_in_hub_cache(files, folder / "hub", name)
    return packages


def trained(base, lesson, packages):
    def train(draft):
        command = [sys.executable, "-P", HERE / "training.py", folder_of(base), draft]
        variables = os.environ | {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1"}
        subprocess.run([*command, json.dumps(lesson)], env=variables, check=True, timeout=900)

    return source.cached("adapter", [base, lesson], train)


def run_suite(suite, only, folder, packages):
    log = source.CACHE / f"{suite}.log"
    print(f"Running {suite}. Its log is {log}", flush=True)
    arguments = [f"tests/{test}" for test in SELECTION["suites"][suite]]
    arguments += ["-k", only] if only else []
    code, results = run_tests(arguments, SELECTION["left_out"], folder, packages, log)
    tests = counting.sort_results(results, SELECTION)
    for test, (column, reason) in tests.items():
        if reason:
            print(f"  {column}: {test}. {reason}", flush=True)
    if code not in (0, 1):
        print(f"  pytest did not finish: its exit code is {code}.", flush=True)
    return tests, code in (0, 1) and bool(tests)


if __name__ == "__main__":
    main()
