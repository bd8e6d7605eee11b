"""`--kv-transfer-config` for the plugin's own connectors, in vllm-ascend's spellings too."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from vllm.config import KVTransferConfig, VllmConfig

from vllm_cann.config import Settings, api_keys, ignored, network, ray
from vllm_cann.config.failure_policy import is_policy_given
from vllm_cann.config.mamba import has_mamba_layers
from vllm_cann.config.naming import architecture_of
from vllm_cann.config.options import (
    Count,
    FileName,
    Only,
    OptionGroup,
    OptionSource,
    PositiveCount,
    source_of,
)
from vllm_cann.config.scheduler import RECOMPUTE_KEY, SchedulingKeys
from vllm_cann.config.unknown import unknown_keys
from vllm_cann.hardware import Chip

ALIGNMENT = 2 * 2**20  # of registered tensors, or a link over HCCS may fail
MODULE = "vllm_cann.transfer.connector"
_STAGED = "MooncakeD2RHConnectorV1"
TRANSPORTS = {  # by the connector's name
    "CannConnector": "tcp",
    "MooncakeConnectorV1": "mooncake",
    "MooncakeConnectorV2": "mooncake",
    "MooncakeConnector": "mooncake",
    "MooncakePullConnector": "mooncake",
    "MooncakePushConnector": "mooncake",
    _STAGED: "mooncake",
    "MooncakeHybridConnector": "mooncake",
    "MooncakeLayerwiseConnector": "mooncake",
    "LLMDataDistCMgrConnector": "datadist",
}
LINK_VARIABLE = "ASCEND_TRANSFER_TIMEOUT"
TABLE_VARIABLE = "DISAGGREGATED_PREFILL_RANK_TABLE_PATH"
_PORT = "VLLM_ASCEND_LLMDD_RPC_PORT"
_DEVICES = "PHYSICAL_DEVICES"
_MOONCAKE = "mooncake-transfer-engine"
_FLAG = "--kv-transfer-config"
_EXTRA = "kv_connector_extra_config"
TCP_FIX = f'add "transport": "tcp" to {_EXTRA}'
_Duration = Annotated[int, Field(ge=1, lt=10**8)]


class TransferVariables(OptionGroup):
    host: Annotated[str | None, Only("VLLM_ASCEND_LLMDD_RPC_IP")] = None
    """The side channel's address. If it is unset or 0.0.0.0, the address is `VLLM_HOST_IP`, then
    `HCCL_IF_IP`, then loopback."""
    lease_seconds: Annotated[
        _Duration,
        Only(
            "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
            "VLLM_NIXL_ABORT_REQUEST_TIMEOUT",
            "VLLM_ASCEND_KVCACHE_DELAY_FREE_TIMEOUT",
            "VLLM_LLMDD_ABORT_REQUEST_TIMEOUT",
        ),
    ] = 480
    """Seconds for which a prefill server keeps unread blocks, and a decode server waits for a
    prefill."""
    link_milliseconds: Annotated[_Duration | None, Only(LINK_VARIABLE)] = None
    """The timeout for a silent peer, in milliseconds. Unset: the time of all of HCCL's retries plus
    3 s, which is 33,064 ms by default."""
    rdma_exponent: Annotated[Count, Only("HCCL_RDMA_TIMEOUT")] = 20
    """HCCL's timeout for one RDMA attempt is 4.096 µs times 2 to this power."""
    rdma_tries: Annotated[PositiveCount, Only("HCCL_RDMA_RETRY_CNT")] = 7
    """The number of RDMA attempts that HCCL makes."""
    physical_devices: Annotated[
        tuple[Count, ...], BeforeValidator(lambda text: text.split(",")), Only(_DEVICES)
    ] = ()
    """A device id for each rank on the host, as in `4,5,6,7`. Only Mooncake builds that are older
    than `mooncake-transfer-engine-npu` need it."""
    rank_table: Annotated[FileName | None, Only(TABLE_VARIABLE)] = None
    """The rank table, which [LLMDataDist](disaggregation.md#llmdatadist) needs."""
    port: Annotated[int, Field(ge=1, lt=2**16), Only(_PORT, "VLLM_LLMDD_RPC_PORT")] = 5557
    """LLMDataDist only: the base port of the prefill server's side channel. Each DP rank listens on
    this port plus its rank times its number of workers."""
    is_external: Annotated[bool, Only("VLLM_ASCEND_EXTERNAL_DP_LB_ENABLED")] = False
    """LLMDataDist only: computes the side channel's port from the global DP rank, instead of the
    rank on this host."""

    @property
    def link_seconds(self) -> float:
        retries_ms = 4.096 * 2 ** min(self.rdma_exponent, 24) * min(self.rdma_tries, 7) / 1000
        return (self.link_milliseconds or int(retries_ms + 3000)) / 1000


class _SideOptions(OptionGroup):
    dp_size: PositiveCount | None = None
    """The server's DP size. It is not needed, because the servers exchange their parallel layouts.
    A wrong size gets a warning."""
    tp_size: PositiveCount | None = None
    """The server's TP size. Not needed."""
    pp_size: PositiveCount | None = None
    """The server's PP size. Not needed."""
    pp_layer_partition: str | None = None
    """The number of layers in each of the server's pipeline stages. Not needed."""


class ExtraOptions(OptionGroup):
    transport: Literal["tcp", "mooncake", "datadist"] | None = None
    """The transport for KV blocks. Unset: chosen by the connector's name."""
    mooncake_protocol: Literal["ascend", "tcp", "rdma"] | None = None
    """The protocol of the Mooncake transport. The device `npu` always uses `ascend`. Elsewhere the
    default is `tcp`, and `rdma` falls back on TCP if Mooncake finds no adapter."""
    kv_load_failure_policy: Literal["recompute", "fail"] | None = None
    """Applies if vLLM's own key of this name is unset. With `fail`, a failed transfer ends its
    request with status 500. If neither key is set, the decode server recomputes the prompt."""
    prefill: _SideOptions = _SideOptions()
    decode: _SideOptions = _SideOptions()
    tls_config: dict[str, Any] | None = None
    """TLS is not supported, so a launch is refused if this object turns `ssl_enable` on."""

    @classmethod
    def of(cls, given: KVTransferConfig) -> "ExtraOptions":
        return cls.read(_extra_keys(given))


def _extra_keys(given: KVTransferConfig) -> OptionSource:
    return OptionSource(given.kv_connector_extra_config, {}, ignored.EXTRA)


@dataclass(frozen=True)
class TransferOptions:
    transport: str
    mooncake_protocol: str
    is_producer: bool
    is_consumer: bool
    host: str
    port: int  # of this engine; 0 for any
    ports: range  # of all the engines that count from the same first port, if that is fixed
    port_flag: str  # the option that sets the first port
    first_local_rank: int  # of this engine, among those of its server's DP ranks on this host
    ranks: int
    lease_seconds: float  # for which a prefiller keeps blocks, and a decoder waits for a prefill
    link_seconds: float  # for which a peer may be silent
    returns_preempted: bool
    secrets: api_keys.Secrets = field(repr=False)  # a peer must have one of these

    @classmethod
    def of(cls, config: VllmConfig) -> "TransferOptions":
        given = config.kv_transfer_config
        parallel = config.parallel_config
        assert given is not None
        extra = ExtraOptions.of(given)
        name = str(given.kv_connector)
        ranks = parallel.world_size
        first = parallel.data_parallel_index * ranks
        local = (parallel.data_parallel_rank_local or 0) * ranks
        variables = TransferVariables.from_environment()
        # A port travels with each request, so a fixed one matters only to a firewall.
        port_flag = "kv_port"
        is_fixed = given.kv_port != KVTransferConfig.kv_port
        start = given.kv_port
        offset = first
        engines = parallel.data_parallel_size
        if name == "LLMDataDistCMgrConnector":
            port_flag = _PORT
            is_fixed = given.is_kv_producer
            start = variables.port
            if not variables.is_external:
                offset = local
                engines = parallel.data_parallel_size_local
        has_cards = Settings.from_environment().device == "npu"
        hosts = variables.host, os.getenv("VLLM_HOST_IP"), os.getenv("HCCL_IF_IP")
        return cls(
            transport=extra.transport or TRANSPORTS[name],
            mooncake_protocol="ascend" if has_cards else extra.mooncake_protocol or "tcp",
            is_producer=given.is_kv_producer,
            is_consumer=given.is_kv_consumer,
            host=next((host for host in hosts if host not in (None, "", "0.0.0.0")), "")
            or "127.0.0.1",
            port=start + offset if is_fixed else 0,
            ports=range(start, start + is_fixed * engines * ranks, ranks),
            port_flag=port_flag,
            first_local_rank=local,
            ranks=ranks,
            lease_seconds=variables.lease_seconds,
            link_seconds=variables.link_seconds,
            returns_preempted=_returns_preempted(config),
            secrets=api_keys.own_secrets(),
        )

    def mooncake_name(self, host: str, rank: int) -> str:
        """A rank's name in Mooncake.

        Builds older than the NPU wheel ignore ASCEND_RT_VISIBLE_DEVICES, so for those it names the
        device.
        """
        ids = TransferVariables.from_environment().physical_devices
        if not (ids and self.has_an_old_mooncake):
            return host
        return f"{host}:0:npu_{ids[self.first_local_rank + rank]}"

    @property
    def has_an_old_mooncake(self) -> bool:
        is_wheel = any(distributions(name=f"{_MOONCAKE}-npu"))
        return (self.transport, self.mooncake_protocol) == ("mooncake", "ascend") and not is_wheel


def _returns_preempted(config: VllmConfig) -> bool:
    return SchedulingKeys.read(source_of(config)).returns_preempted


def is_ours(config: VllmConfig) -> bool:
    given = config.kv_transfer_config
    return given is not None and given.kv_connector_module_path == MODULE


def cache_alignment(config: VllmConfig) -> int:
    """The alignment, in bytes, that the transport needs of KV cache tensors on a chip."""
    return ALIGNMENT if is_ours(config) and TransferOptions.of(config).transport != "tcp" else 1


def apply_defaults(config: VllmConfig) -> None:
    """Points the connector at the plugin's module.

    This must run before vLLM imports the connector.
    """
    if (given := config.kv_transfer_config) is None or given.kv_connector not in TRANSPORTS:
        return
    if (given.kv_connector_module_path or "vllm.").startswith(("vllm.", "vllm_ascend.", MODULE)):
        given.kv_connector_module_path = MODULE
        if not is_policy_given(given):
            policy = ExtraOptions.of(given).kv_load_failure_policy
            given.kv_load_failure_policy = policy or "recompute"
        _keep_mm_hashes(config)
        if network.is_placed_by_ray(config.parallel_config):
            ray.pass_on_to_engines([api_keys.VARIABLE])


def _keep_mm_hashes(config: VllmConfig) -> None:
    """Makes vLLM hash images, since peers compare those hashes.

    vLLM skips hashing if prefix caching is off and the processor cache's size is exactly 0. A
    negative size also turns that cache off.
    """
    mm_config = config.model_config.multimodal_config
    if mm_config and mm_config.mm_processor_cache_gb == 0:
        mm_config.mm_processor_cache_gb = -1


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if (given := config.kv_transfer_config) is None or not is_ours(config):
        return
    options = TransferOptions.of(config)
    model = config.model_config
    if model.runner_type == "pooling" or has_mamba_layers(model):
        reason = (
            "it has Mamba layers, and its states are not transferred"
            if has_mamba_layers(model)
            else "it is a pooling model"
        )
        yield (
            f"{architecture_of(model)} cannot use disaggregated prefill: {reason}. Remove {_FLAG}."
        )
    if model.enable_sleep_mode:
        yield (
            f"--enable-sleep-mode would unmap memory that {_FLAG} shares with peers. Remove one of "
            "these flags."
        )
    if (ExtraOptions.of(given).tls_config or {}).get("ssl_enable"):
        yield (
            f"{_FLAG} tls_config is not supported. Remove it, and run the servers on a private "
            "network."
        )
    if not 0 <= options.port < 2**16:
        yield (
            f"{options.port_flag} leads to port {options.port}, which does not exist. Change "
            f"{options.port_flag} so that the port is from 0 to 65535."
        )
    if options.transport == "mooncake" and chip and not chip.features.datadist:
        yield (
            f"Mooncake reads device memory through HIXL, which the {chip} lacks. To transfer over "
            f"TCP instead, {TCP_FIX}."
        )
    elif options.transport == "mooncake":
        yield from _mooncake_problems(config, options)
    if options.transport == "datadist" and (chip is None or not chip.features.datadist):
        yield f"LLMDataDist needs an A2 or an A3. To transfer over TCP instead, {TCP_FIX}."


def _mooncake_problems(config: VllmConfig, options: TransferOptions) -> Iterator[str]:
    settings = Settings.from_environment()
    package = _MOONCAKE
    device = settings.device
    if settings.is_dry_run:
        pass
    elif find_spec("mooncake") is None:
        build = "npu" if device == "npu" else "non-cuda"
        yield f"{_FLAG} needs Mooncake. Install {package}-{build}, or {TCP_FIX}."
    elif device == "npu" and any(distributions(name=f"{package}-non-cuda")):
        yield f"{package}-non-cuda cannot read NPU memory. Replace it with {package}-npu."
    assert config.kv_transfer_config is not None
    is_chosen = ExtraOptions.of(config.kv_transfer_config).transport == "mooncake"
    if options.secrets != api_keys.NO_KEY and not is_chosen:
        yield (
            "This server has an API key, but Mooncake's ports check none, so anyone who reaches "
            'them can access the KV cache. To accept that on a private network, put "transport": '
            f'"mooncake" in {_EXTRA}. Otherwise {TCP_FIX}.'
        )
    if options.mooncake_protocol == "ascend" and device != "npu" and not settings.is_dry_run:
        yield (
            f"{_FLAG} {_EXTRA}.mooncake_protocol ascend needs a card, but the device is {device}. "
            "Use tcp or rdma."
        )
    engines = config.parallel_config.data_parallel_size_local
    needed = max(engines * options.ranks, options.first_local_rank + options.ranks)
    if 0 < len(ids := TransferVariables.from_environment().physical_devices) < needed:
        yield (
            f"{_DEVICES} lists {len(ids)} devices for {needed} ranks. List a device for each rank."
        )


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    given = config.kv_transfer_config
    if _returns_preempted(config) and not (given and is_ours(config) and given.is_kv_consumer):
        yield (
            f"--additional-config {RECOMPUTE_KEY}",
            " It is for a decoder (kv_role kv_consumer) that uses one of the plugin's connectors.",
        )
    if given is None or not is_ours(config):
        return
    extra = ExtraOptions.of(given)
    parallel = config.parallel_config
    known = [option.path for option in extra.options()]
    yield from unknown_keys(_extra_keys(given), known, ignored.EXTRA_KEYS)
    yield from TransferVariables.overridden(source_of(config))
    name, side = ("prefill", extra.prefill) if given.is_kv_producer else ("decode", extra.decode)
    for key, size in (
        ("dp_size", parallel.data_parallel_size),
        ("tp_size", parallel.tensor_parallel_size),
        ("pp_size", parallel.pipeline_parallel_size),
    ):
        if getattr(side, key) not in (None, size):
            yield f"{_FLAG} {_EXTRA}.{name}.{key}", f" Peers are told the real size, {size}."
    if extra.kv_load_failure_policy not in (None, given.kv_load_failure_policy):
        yield f"{_FLAG} {_EXTRA}.kv_load_failure_policy", " vLLM's key of that name goes before it."
    options = TransferOptions.of(config)
    if extra.mooncake_protocol and options.transport != "mooncake":
        yield f"{_FLAG} {_EXTRA}.mooncake_protocol", " It is for the Mooncake transport."
    elif extra.mooncake_protocol not in (None, options.mooncake_protocol):
        yield (
            f"{_FLAG} {_EXTRA}.mooncake_protocol",
            " Mooncake's build for cards always uses ascend.",
        )
    if os.getenv(_DEVICES) and not options.has_an_old_mooncake:
        yield _DEVICES, f" It is for Mooncake's Ascend builds that are older than {_MOONCAKE}-npu."
    if options.port_flag == _PORT and given.kv_port != KVTransferConfig.kv_port:
        yield f"{_FLAG} kv_port", f" Set this connector's port with {_PORT}."
    if given.kv_connector == _STAGED:
        yield f"{_STAGED}'s staging in host memory", " It runs as MooncakeConnectorV1."
    if given.enable_permute_local_kv:
        yield f"{_FLAG} enable_permute_local_kv", ""
    if given.kv_buffer_device != config.device_config.device_type:
        yield f"{_FLAG} kv_buffer_device", " Blocks are read directly from the KV cache."
