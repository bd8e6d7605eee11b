"""`--kv-transfer-config` for the plugin's own connectors, in vllm-ascend's spellings too."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Any, Literal

from pydantic import PositiveInt, ValidationError
from vllm.config import KVTransferConfig, VllmConfig
from vllm.logger import init_logger

from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip
from vllm_cann.settings import Settings
from vllm_cann.settings.groups import Group, given_keys
from vllm_cann.settings.naming import architecture_of
from vllm_cann.settings.scheduling import HAND_BACK_KEY, NESTED_KEY
from vllm_cann.settings.states import has_states

logger = init_logger("vllm.cann")

ALIGNMENT = 2 * 2**20  # of registered tensors, or a link over HCCS may fail
MODULE = "vllm_cann.transfer.connector"
TRANSPORTS = {  # by the connector's name
    "CannConnector": "tcp",
    "MooncakeConnectorV1": "mooncake",
    "MooncakeConnector": "mooncake",
    "MooncakeHybridConnector": "mooncake",
    "MooncakeLayerwiseConnector": "mooncake",
    "LLMDataDistCMgrConnector": "datadist",
}
# Of each list, the first that is set counts.
HOLD_VARIABLES = (
    *("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "VLLM_NIXL_ABORT_REQUEST_TIMEOUT"),
    *("VLLM_ASCEND_KVCACHE_DELAY_FREE_TIMEOUT", "VLLM_LLMDD_ABORT_REQUEST_TIMEOUT"),
)
_HOST_VARIABLES = "VLLM_ASCEND_LLMDD_RPC_IP", "VLLM_HOST_IP", "HCCL_IF_IP"
_PORT_VARIABLES = "VLLM_ASCEND_LLMDD_RPC_PORT", "VLLM_LLMDD_RPC_PORT"
LINK_VARIABLE, _DEVICES = "ASCEND_TRANSFER_TIMEOUT", "PHYSICAL_DEVICES"
_EXTERNAL_VARIABLE = "VLLM_ASCEND_EXTERNAL_DP_LB_ENABLED"
VARIABLES = *HOLD_VARIABLES, _HOST_VARIABLES[0], *_PORT_VARIABLES, _EXTERNAL_VARIABLE
_REMOVED_KEYS = "kv_parallel_size", "kv_rank", "kv_ip", "kv_buffer_size"
_MOONCAKE = "mooncake-transfer-engine"
_FLAG, _EXTRA = "--kv-transfer-config", "kv_connector_extra_config"


class _Side(Group):
    dp_size: PositiveInt | None = None
    tp_size: PositiveInt | None = None
    pp_size: PositiveInt | None = None
    pp_layer_partition: str | None = None


class _Extra(Group):
    transport: Literal["tcp", "mooncake", "datadist"] | None = None
    mooncake_protocol: Literal["ascend", "tcp", "rdma"] | None = None
    kv_load_failure_policy: Literal["recompute", "fail"] = "recompute"
    prefill: _Side = _Side()
    decode: _Side = _Side()
    tls_config: dict[str, Any] = {}  # noqa: RUF012

    @classmethod
    def of(cls, given: KVTransferConfig) -> "_Extra":
        try:
            return cls.model_validate(given.kv_connector_extra_config)
        except ValidationError as error:
            lines = (
                f"{_FLAG} {'.'.join(map(str, (_EXTRA, *problem['loc'])))} cannot be "
                f"{problem['input']!r}. {problem['msg']}."
                for problem in error.errors()
            )
            raise LaunchError("\n".join(lines)) from None


@dataclass(frozen=True)
class TransferOptions:
    transport: str
    mooncake_protocol: str
    is_producer: bool
    is_consumer: bool
    host: str
    port: int  # of this engine; 0 for any
    first_rank: int  # of this engine, among those of its server's DP ranks
    first_local_rank: int  # likewise, on this host
    ranks: int
    hold_seconds: float  # for which a prefiller keeps blocks, and a decoder waits for a prefill
    link_seconds: float  # for which a peer may be silent
    hands_back: bool
    hashes_media: bool  # vLLM only numbers images if no cache needs their hashes

    @classmethod
    def of(cls, config: VllmConfig) -> "TransferOptions":
        given, parallel = config.kv_transfer_config, config.parallel_config
        assert given is not None
        extra, name, ranks = _Extra.of(given), str(given.kv_connector), parallel.world_size
        first = parallel.data_parallel_index * ranks
        local = (parallel.data_parallel_rank_local or 0) * ranks
        port = 0  # it travels with each request, so it matters only to a firewall
        if name == "LLMDataDistCMgrConnector":
            is_external = os.environ.get(_EXTERNAL_VARIABLE) == "1"
            if given.is_kv_producer:
                port = int(_number(_PORT_VARIABLES, 5557)) + (first if is_external else local)
        elif given.kv_port != KVTransferConfig.kv_port:
            port = given.kv_port + first
        media = config.model_config.multimodal_config
        has_cards = Settings.from_environment().device == "npu"
        hosts = (os.environ.get(variable) for variable in _HOST_VARIABLES)
        return cls(
            transport=extra.transport or TRANSPORTS[name],
            mooncake_protocol=extra.mooncake_protocol or ("ascend" if has_cards else "tcp"),
            is_producer=given.is_kv_producer,
            is_consumer=given.is_kv_consumer,
            host=next((host for host in hosts if host not in (None, "", "0.0.0.0")), "")
            or "127.0.0.1",
            port=port,
            first_rank=first,
            first_local_rank=local,
            ranks=ranks,
            hold_seconds=_number(HOLD_VARIABLES, 480),
            link_seconds=_number((LINK_VARIABLE,), _rdma_milliseconds()) / 1000,
            hands_back=_hands_back(config),
            hashes_media=config.cache_config.enable_prefix_caching
            or bool(media and media.mm_processor_cache_gb),
        )

    def mooncake_name(self, host: str, rank: int) -> str:
        """Builds from before the wheel for cards take no notice of ASCEND_RT_VISIBLE_DEVICES."""
        if not (self.has_an_old_mooncake and (ids := _physical_devices())):
            return host
        return f"{host}:0:npu_{ids[self.first_local_rank + rank]}"

    @property
    def has_an_old_mooncake(self) -> bool:
        is_wheel = any(distributions(name=f"{_MOONCAKE}-npu"))
        return (self.transport, self.mooncake_protocol) == ("mooncake", "ascend") and not is_wheel


def _physical_devices() -> list[str]:
    ids = [word.strip() for word in text.split(",")] if (text := os.getenv(_DEVICES)) else []
    if not all(word.isdecimal() for word in ids):
        raise LaunchError(f"{_DEVICES} cannot be {text!r}. List device ids, as in 4,5,6,7.")
    return ids


def _rdma_milliseconds() -> int:
    """A little longer than HCCL keeps trying."""
    exponent, tries = _number(("HCCL_RDMA_TIMEOUT",), 20), _number(("HCCL_RDMA_RETRY_CNT",), 7)
    return int(4.096 * 2 ** min(exponent, 24) * min(tries, 7) / 1000 + 3000)


def _number(variables: tuple[str, ...], default: int) -> float:
    if (name := next((name for name in variables if os.environ.get(name)), None)) is None:
        return default
    if not (text := os.environ[name].strip()).isdecimal() or not 0 < int(text) < 10**8:
        raise LaunchError(f"{name} cannot be {text!r}. Set it to a whole number above 0.")
    return int(text)


def _hands_back(config: VllmConfig) -> bool:
    keys = given_keys(config)
    if not isinstance(nested := keys.get(NESTED_KEY, {}), dict):
        raise LaunchError(f"--additional-config {NESTED_KEY} cannot be {nested!r}. Give an object.")
    if (value := nested.get(HAND_BACK_KEY, keys.get(HAND_BACK_KEY, False))) not in (True, False):
        raise LaunchError(
            f"--additional-config {HAND_BACK_KEY} cannot be {value!r}. Write true or false."
        )
    return bool(value)


def without_removed_keys(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """For the flag's type: older scripts give keys that vLLM would now refuse."""

    def parse_the_rest(text: str) -> Any:
        try:
            keys = dict(json.loads(text))
        except (ValueError, TypeError):
            return parse(text)
        for key in sorted(keys.keys() & _REMOVED_KEYS):
            logger.warning("%s %s has no effect. vLLM no longer has it.", _FLAG, key)
            del keys[key]
        return parse(json.dumps(keys))

    return parse_the_rest


def is_ours(config: VllmConfig) -> bool:
    given = config.kv_transfer_config
    return given is not None and given.kv_connector_module_path == MODULE


def cache_alignment(config: VllmConfig) -> int:
    """On a chip."""
    return ALIGNMENT if is_ours(config) and TransferOptions.of(config).transport != "tcp" else 1


def settle(config: VllmConfig) -> None:
    """Before vLLM imports the connector."""
    if (given := config.kv_transfer_config) is None or given.kv_connector not in TRANSPORTS:
        return
    if (given.kv_connector_module_path or "vllm.").startswith(("vllm.", "vllm_ascend.", MODULE)):
        given.kv_connector_module_path = MODULE
        if given.kv_load_failure_policy == "fail":  # vLLM's default, which may not have been given
            given.kv_load_failure_policy = _Extra.of(given).kv_load_failure_policy


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if (given := config.kv_transfer_config) is None or not is_ours(config):
        return
    options, model = TransferOptions.of(config), config.model_config
    if model.runner_type == "pooling" or has_states(model):
        reason = "its states are not transferred" if has_states(model) else "it only pools"
        yield f"{architecture_of(model)} cannot be split: {reason}. Remove {_FLAG}."
    if model.enable_sleep_mode:
        yield f"--enable-sleep-mode would unmap memory that {_FLAG} gives to peers. Remove one."
    if _Extra.of(given).tls_config.get("ssl_enable"):
        yield f"{_FLAG} tls_config is not supported. Remove it, and keep to a private network."
    if not 0 <= options.port < 2**16:
        yield f"{_FLAG} kv_port leads to port {options.port}, which does not exist. Use another."
    name, fix = given.kv_connector, f'or add "transport": "tcp" to {_EXTRA}'
    if options.transport == "mooncake":
        yield from _mooncake_problems(config, options, fix)
    if options.transport == "datadist" and (chip is None or chip.is_inference_series):
        yield f"{name} needs an A2 or an A3. Use CannConnector, {fix}."


def _mooncake_problems(config: VllmConfig, options: TransferOptions, fix: str) -> Iterator[str]:
    settings, package = Settings.from_environment(), _MOONCAKE
    device = settings.device
    if settings.is_dry_run:
        pass
    elif find_spec("mooncake") is None:
        build = "npu" if device == "npu" else "non-cuda"
        yield f"{_FLAG} needs Mooncake. Install {package}-{build}, {fix}."
    elif device == "npu" and any(distributions(name=f"{package}-non-cuda")):
        yield f"{package}-non-cuda cannot read a card's memory. Replace it with {package}-npu."
    if options.mooncake_protocol == "ascend" and device != "npu" and not settings.is_dry_run:
        yield f"{_FLAG} {_EXTRA}.mooncake_protocol ascend needs a card. Use tcp or rdma."
    engines = config.parallel_config.data_parallel_size_local
    needed = max(engines * options.ranks, options.first_local_rank + options.ranks)
    if 0 < len(ids := _physical_devices()) < needed:
        yield f"{_DEVICES} lists {len(ids)} devices for {needed} ranks. List one for each."


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    given, nested = config.kv_transfer_config, given_keys(config).get(NESTED_KEY, {})
    if _hands_back(config) and not (given and is_ours(config) and given.is_kv_consumer):
        yield f"--additional-config {HAND_BACK_KEY}", " It is for a decoder."
    for key in sorted(nested.keys() - {HAND_BACK_KEY}):
        yield f"--additional-config {NESTED_KEY}.{key}", ""
    if given is None or not is_ours(config):
        return
    extra, parallel = _Extra.of(given), config.parallel_config
    yield from ((f"{_FLAG} {_EXTRA}.{key}", hint) for key, hint in extra.unknown_keys())
    name, side = ("prefill", extra.prefill) if given.is_kv_producer else ("decode", extra.decode)
    for key, size in (
        ("dp_size", parallel.data_parallel_size),
        ("tp_size", parallel.tensor_parallel_size),
        ("pp_size", parallel.pipeline_parallel_size),
    ):
        if getattr(side, key) not in (None, size):
            yield f"{_FLAG} {_EXTRA}.{name}.{key}", f" Peers are told the real size, {size}."
    options = TransferOptions.of(config)
    if extra.mooncake_protocol and options.transport != "mooncake":
        yield f"{_FLAG} {_EXTRA}.mooncake_protocol", " It is for Mooncake."
    if os.getenv(_DEVICES) and not options.has_an_old_mooncake:
        yield _DEVICES, " It is for Mooncake's older builds for cards."
    if (
        given.kv_connector == "LLMDataDistCMgrConnector"
        and given.kv_port != KVTransferConfig.kv_port
    ):
        yield f"{_FLAG} kv_port", f" This connector's port is {_PORT_VARIABLES[0]}."
    if given.enable_permute_local_kv:
        yield f"{_FLAG} enable_permute_local_kv", ""
    if given.kv_buffer_device != config.device_config.device_type:
        yield f"{_FLAG} kv_buffer_device", " Blocks are read from the cache itself."
