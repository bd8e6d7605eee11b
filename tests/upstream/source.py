"""Fetches vLLM's tests, and the packages that they import, from the index that uv is set to use."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
import urllib.request
from importlib import metadata
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-cann" / "upstream"
LIMIT_SECONDS = 900


def fetch_tests(version, sha256):
    """A folder with the source package's tests and their data, but without its `vllm/`."""
    if (installed := metadata.version("vllm")) != version:
        raise ValueError(f"The selection is for vLLM {version}, but {installed} is installed.")

    def fetch(draft):
        with tempfile.TemporaryFile() as archive:
            download(_address(version), archive, sha256)
            unpack(archive, draft)

    return cached("tests", sha256, fetch)


def install(requirements):
    """A folder for `PYTHONPATH`. Without dependencies, so that nothing hides the project's own."""

    def fill(draft):
        # In the project's folder, uv would leave out the packages that the project excludes.
        _uv("install", "--compile-bytecode", "--directory", draft, "--target", ".", *requirements)

    return cached("packages", [sys.version_info[:2], requirements], fill)


def cached(name, key, fill):
    """A folder that is filled once for each key, and appears whole or not at all."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=CACHE))
        try:
            fill(draft)
            if not folder.exists():  # another run may have been faster
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def download(address, file, sha256):
    deadline, digest = time.monotonic() + LIMIT_SECONDS, hashlib.sha256()
    with urllib.request.urlopen(address, timeout=180) as reply:
        while chunk := reply.read1(2**20):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The source package took over {LIMIT_SECONDS} s to download.")
            digest.update(chunk)
            file.write(chunk)
    if digest.hexdigest() != sha256:
        raise ValueError(f"The source package has the hash {digest.hexdigest()}, not {sha256}.")
    file.seek(0)


def unpack(archive, folder):
    with tarfile.open(fileobj=archive) as tar:
        for member in tar:
            member.name = member.name.partition("/")[2]
            if member.name.startswith(("tests/", "examples/")) and member.isfile():
                tar.extract(member, folder, filter="data")


def _address(version):
    lock = _uv("compile", "-", "--format", "pylock.toml", text=f"vllm=={version}")
    source = tomllib.loads(lock)["packages"][0].get("sdist", {})
    if "url" not in source:
        raise ValueError(f"The package index has no source package of vLLM {version}.")
    return source["url"]


def _uv(*arguments, text=""):
    command = [os.environ.get("UV", "uv"), "pip", *arguments, "--no-deps", "--quiet"]
    options = {"input": text, "text": True, "check": True, "timeout": LIMIT_SECONDS}
    command += ["--python", sys.executable]
    return subprocess.run(command, stdout=subprocess.PIPE, **options).stdout
