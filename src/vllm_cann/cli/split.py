"""`vllm-cann split`: a prefill server, a decode server and the proxy, on this machine."""

import argparse
import asyncio
import json
import logging
import os
import shlex
import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_cann.cli import proxy
from vllm_cann.cli.values import number, seconds
from vllm_cann.config.env import SERVERS_ON_HOST, Settings
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import devices as cards
from vllm_cann.proxy.options import Options
from vllm_cann.transfer.protocol import Address

if TYPE_CHECKING:
    from vllm_cann.cli.children import Child

SUMMARY = "serve a model from a prefill server and a decode server on this machine"

logger = logging.getLogger(__name__)

_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_REFUSED_FLAGS = "--host", "--port", "--uds", "--ssl-", "--headless", "--grpc"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options] [flags of `vllm serve`, for both servers]"
    parser.allow_abbrev = False
    parser.set_defaults(other_words=[])
    proxy.add_front_arguments(parser)
    for side in _ROLES:
        parser.add_argument(
            f"--{side}-flags",
            type=shlex.split,
            action="extend",
            default=[],
            metavar="FLAGS",
            help=f"`vllm serve` flags for the {side} server only, as in "
            f"--{side}-flags='--max-num-seqs 8'",
        )
    parser.add_argument(
        "--kv-transfer-config",
        type=_json_object,
        default={},
        metavar="JSON",
        help="the KV transfer config of both servers; kv_role is set for each "
        "(default: the connector CannConnector)",
    )
    parser.add_argument(
        "--start-timeout",
        type=seconds,
        default=3600,
        metavar="N",
        help="seconds to wait for the servers to start, including any download "
        "(default: %(default)s)",
    )
    proxy.add_tuning_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from vllm_cann.proxy.server import bind

    if not arguments.other_words:
        raise LaunchError("Name a model: vllm-cann split MODEL.")
    words = {side: arguments.other_words + vars(arguments)[f"{side}_flags"] for side in _ROLES}
    for word in (word for side in _ROLES for word in words[side]):
        if word.startswith(_REFUSED_FLAGS):
            raise LaunchError(
                f"With {word} the proxy could not reach the servers. Remove that flag, or start "
                "the servers yourself and use `vllm-cann proxy`."
            )
    proxy.prepare_process(arguments)
    resources = _resource_variables(words)
    listener = bind(arguments.host, arguments.port)
    with bind("127.0.0.1", 0) as one, bind("127.0.0.1", 0) as other:
        prefiller, decoder = (Address(*probe.getsockname()) for probe in (one, other))
    options = proxy.options_with(
        arguments,
        prefillers=[prefiller],
        decoders=[decoder],
        advertise_host=_LOOPBACK.get(listener.getsockname()[0]),
        client_keys=_api_keys(words["decode"]),
        backend_key=None,  # the servers get the client's own
    )
    launches = {}
    for (side, role), address in zip(_ROLES.items(), (prefiller, decoder), strict=True):
        transfer = {"kv_connector": "CannConnector"} | arguments.kv_transfer_config
        ours = "--kv-transfer-config", json.dumps(transfer | {"kv_role": role})
        # A side's own flags come last, and override the others.
        command = [*arguments.other_words, *ours, *vars(arguments)[f"{side}_flags"]]
        launches[side] = command, address, {"VLLM_HOST_IP": address.host} | resources[side]
    status: int = uvloop.run(_supervise(launches, options, listener, arguments.start_timeout))
    return status


async def _supervise(
    launches: dict[str, Any], options: Options, listener: socket.socket, start_seconds: float
) -> int:
    from vllm_cann.cli.children import running
    from vllm_cann.proxy.server import serving

    async def serve(children: list["Child"]) -> None:
        try:
            async with asyncio.timeout(start_seconds):
                await asyncio.gather(*(child.ready() for child in children))
        except TimeoutError:
            late = " and the ".join(f"{c.name} server" for c in children if not c.is_ready)
            logger.error(
                "The %s did not start in %g s. To wait longer, raise --start-timeout.",
                late,
                start_seconds,
            )
            return
        async with serving(options, listener):
            await stop.wait()

    stop = proxy.stop_signal()
    with running(launches) as children:
        service = asyncio.create_task(serve(children))
        while not (dead := [c for c in children if c.ending]) and not stop.is_set():
            if (await asyncio.wait([service], timeout=0.1))[0]:
                break
        service.cancel()
        with suppress(asyncio.CancelledError):
            await service
    for child in dead:  # logged last, so that the servers' output does not bury it
        logger.error(
            "The %s server has %s, so the proxy and the other server have been stopped.",
            child.name,
            child.ending,
        )
    return 0 if stop.is_set() and not dead else 1


def _resource_variables(words: dict[str, list[str]]) -> dict[str, dict[str, str]]:
    """The variables that give each side its part of the machine."""
    settings = Settings.from_environment()
    if settings.chip is None:
        return {side: {SERVERS_ON_HOST: str(len(_ROLES))} for side in _ROLES}
    prefill, decode = (_devices_needed(words[side]) for side in _ROLES)
    if prefill is None or decode is None:
        if prefill or decode:
            logger.warning(
                "Only one server has --device-ids. The other takes the first devices, which may be "
                "the same ones. Give --device-ids to both servers."
            )
        return {side: {} for side in _ROLES}
    devices = settings.visible_devices()
    if (unused := len(devices) - prefill - decode) < 0:
        raise LaunchError(
            f"The prefill server needs {prefill} devices and the decode server {decode}, and "
            f"{len(devices)} are visible. Use fewer ranks, or check {cards.VISIBLE_DEVICES}."
        )
    parts = devices[: prefill + unused // 2], devices[prefill + unused // 2 :]
    return {
        side: {cards.VISIBLE_DEVICES: ",".join(map(str, part))}
        for side, part in zip(_ROLES, parts, strict=True)
    }


def _api_keys(words: list[str]) -> list[str]:
    """A server's API keys, found as vLLM finds them.

    Keys in a `--config` file are known only to the server.
    """
    parser = argparse.ArgumentParser("vllm-cann split", add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", "--api_key", nargs="+")
    parser.add_argument("--config")
    given = parser.parse_known_args(words)[0]
    keys = given.api_key or ([] if given.config else [os.getenv("VLLM_API_KEY")])
    return [key for key in keys if key]


def _devices_needed(words: list[str]) -> int | None:
    """The number of devices that a server's flags need. None if the flags name the devices."""
    parser = argparse.ArgumentParser("vllm-cann split", add_help=False, allow_abbrev=False)
    size = number(int, 1, 10**6, "a size")
    for kind in "tensor", "pipeline", "data":
        flags = f"--{kind}-parallel-size", f"--{kind}_parallel_size", f"-{kind[0]}p"
        parser.add_argument(*flags, dest=kind, type=size, default=1)
    parser.add_argument("--device-ids", "--device_ids")
    parser.add_argument("--config")
    file_flags = _flags_in_config_file(parser.parse_known_args(words)[0].config)
    given = parser.parse_known_args([*file_flags, *words])[0]
    return None if given.device_ids else given.tensor * given.pipeline * given.data


def _flags_in_config_file(path: str | None) -> list[str]:
    """The options of vLLM's `--config` file. If the file is faulty, the server says why."""
    import yaml

    document = None
    with suppress(OSError, yaml.YAMLError):
        document = yaml.safe_load(Path(path).read_bytes()) if path else None
    options = document if isinstance(document, dict) else {}
    return [f"--{name}={value}" for name, value in options.items() if value is not None]


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text} is not a JSON object")
