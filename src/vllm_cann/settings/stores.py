"""Connectors that keep caches in a store: vLLM's and third parties'."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_cann.hardware import Chip


def settle(config: VllmConfig) -> None:
    """Before vLLM imports the connector."""


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if (given := config.kv_transfer_config) and not given.kv_connector_module_path:
        yield f"--kv-transfer-config {given.kv_connector} is not supported. Use CannConnector."


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    yield from ()
