"""The secrets with which side channels prove to each other that they have a server's API key.

vLLM gives `--api-key` only to its API server. Engines and workers inherit secrets that are derived
from it through the environment, which unlike the configuration is not logged.
"""

import argparse
import hashlib
import os
from collections.abc import Iterable
from typing import Any

VARIABLE = "_VLLM_CANN_PEER_SECRETS"

Secrets = tuple[bytes, ...]


def secrets_for(keys: Iterable[str]) -> Secrets:
    """Derives one secret from each API key. A secret cannot be used to call the API."""
    texts = (f"vllm-cann side channel {key}" for key in keys)
    return tuple(hashlib.sha256(text.encode(errors="surrogateescape")).digest() for text in texts)


NO_KEY = secrets_for([""])


def own_secrets() -> Secrets:
    """This server's secrets.

    As in vLLM, `--api-key` overrides `VLLM_API_KEY`, and an empty key counts as no key.
    """
    if (given := os.environ.get(VARIABLE)) is not None:
        return tuple(map(bytes.fromhex, given.split())) or NO_KEY
    return secrets_for([os.environ.get("VLLM_API_KEY", "")])


def record_api_keys(parser: argparse.ArgumentParser) -> None:
    actions = parser._option_string_actions
    if plain := actions.get("--api-key"):
        actions["--api-key"] = _RecordKeys(plain.option_strings, plain.dest, plain.nargs)


class _RecordKeys(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values)
        secrets = secrets_for(key for key in values if key)
        os.environ[VARIABLE] = " ".join(secret.hex() for secret in secrets)


def mark_request(params: Any) -> None:
    """Marks a request as coming from a server that has an API key.

    A headless engine has no other way to know.
    """
    transfer_params = (getattr(params, "extra_args", None) or {}).get("kv_transfer_params")
    if isinstance(transfer_params, dict) and own_secrets() != NO_KEY:
        transfer_params["server_has_key"] = True
