"""`vllm-cann proxy`: the command's flags, which extend those of vllm-ascend's proxy."""

import argparse
import asyncio
import logging
import os
import resource
import signal
from contextlib import suppress
from dataclasses import fields
from typing import Any

from vllm_cann.cli.values import number, port, seconds
from vllm_cann.errors import LaunchError
from vllm_cann.proxy.options import Options, parse_address
from vllm_cann.transfer.protocol import Address

SUMMARY = "serve the OpenAI API from prefill servers and decode servers"

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_front_arguments(parser)
    for role, default in ("prefiller", 8001), ("decoder", 8002):
        hosts = f"--{role}-hosts"
        ports = f"--{role}-ports"
        text = f"the host of each {role}, in the order of {ports} (default: localhost)"
        parser.add_argument(hosts, nargs="+", default=["localhost"], metavar="HOST", help=text)
        text = f"the port of each {role} (default: {default})"
        parser.add_argument(
            ports, nargs="+", type=port, default=[default], metavar="PORT", help=text
        )
    parser.add_argument(
        "--advertise-host",
        metavar="HOST",
        help="the address at which decoders reach the proxy, if --host is a wildcard",
    )
    parser.add_argument(
        "--api-key",
        nargs="+",
        default=[],
        metavar="KEY",
        help="API keys; a client must send one of them (default: OPENAI_API_KEY, if that is set)",
    )
    add_tuning_arguments(parser)


def add_front_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=port, default=8000, help="the port to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--layerwise",
        action="store_true",
        help="call the decoder first, so that it reads each layer's KV cache while the prefiller "
        "computes the next layer",
    )


def add_tuning_arguments(parser: argparse.ArgumentParser) -> None:
    count = number(int, 0, 10**6, "a count")
    tries = number(int, 1, 100, "a count")
    delay = number(float, 0.0, 60.0, "a number of seconds")
    for flag, kind, default, text in (
        (
            "--max-retries",
            tries,
            3,
            "attempts at a request's prefill and at its decode, counting the first",
        ),
        (
            "--retry-delay",
            delay,
            0.001,
            "seconds before the first retry; the delay doubles with each retry",
        ),
        ("--max-waiting-retries", count, 3, "retries to reach a newly added instance"),
        (
            "--waiting-retry-interval",
            seconds,
            10,
            "seconds between retries to reach a newly added instance",
        ),
        (
            "--timeout",
            seconds,
            3600,
            "seconds to wait for a whole response, or for a stream's next chunk",
        ),
        ("--health-interval", seconds, 1, "seconds between health checks of each instance"),
        (
            "--health-timeout",
            seconds,
            30,
            "seconds without an answer to a health check before the instance's requests are ended",
        ),
        (
            "--workers",
            tries,
            1,
            "has no effect: the proxy runs as one process, to track every instance's load",
        ),
    ):
        text += " (default: %(default)s)"
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=text)
    levels = "debug", "info", "warning", "error", "critical"
    parser.add_argument("--log-level", type=str.lower, choices=levels, default="info")


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from vllm_cann.proxy.server import bind, serving

    async def serve() -> None:
        stop = stop_signal()
        async with serving(options, bind(arguments.host, arguments.port)):
            await stop.wait()

    options = options_of(arguments)
    prepare_process(arguments)
    if options.backend_key in options.client_keys:
        logger.info("Clients must send the key in OPENAI_API_KEY, as Authorization: Bearer KEY.")
    uvloop.run(serve())
    return 0


def options_of(arguments: argparse.Namespace) -> Options:
    backend_key = os.environ.get("OPENAI_API_KEY", "")
    client_keys = [key for key in arguments.api_key if key] or [backend_key]
    return options_with(
        arguments,
        prefillers=_addresses("prefiller", arguments.prefiller_hosts, arguments.prefiller_ports),
        decoders=_addresses("decoder", arguments.decoder_hosts, arguments.decoder_ports),
        client_keys=[key for key in client_keys if key],
        backend_key=backend_key or None,
    )


def options_with(arguments: argparse.Namespace, **more: Any) -> Options:
    given: dict[str, Any] = {**vars(arguments), "admin_key": os.getenv("ADMIN_API_KEY"), **more}
    return Options(**{field.name: given[field.name] for field in fields(Options)})


def prepare_process(arguments: argparse.Namespace) -> None:
    form = "%(levelname)s %(asctime)s [proxy] %(message)s"
    logging.basicConfig(level=arguments.log_level.upper(), format=form, datefmt="%m-%d %H:%M:%S")
    if arguments.workers > 1:
        logger.warning(
            "--workers has no effect. The proxy runs as one process, to track every instance's "
            "load."
        )
    with suppress(ValueError, OSError):  # each stream takes two sockets
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for kind in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        # Under nohup, SIGHUP stays ignored.
        if kind != signal.SIGHUP or signal.getsignal(kind) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(kind, stop.set)
    return stop


def _addresses(role: str, hosts: list[str], ports: list[int]) -> list[Address]:
    if len(hosts) != len(ports):
        raise LaunchError(
            f"--{role}-hosts has {len(hosts)} entries and --{role}-ports has {len(ports)}. Give a "
            "host for each port, even if the hosts are the same."
        )
    try:
        return [parse_address(str(Address(*pair))) for pair in zip(hosts, ports, strict=True)]
    except ValueError:
        raise LaunchError(
            f"--{role}-hosts cannot be {' '.join(hosts)}. Give names or addresses, with no scheme "
            "and no port."
        ) from None
