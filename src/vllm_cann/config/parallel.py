"""The options for parallelism and EPLB, in every spelling that vllm-ascend has had."""

import os
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field
from vllm.config import ModelConfig, VllmConfig

from vllm_cann.config.env import SERVERS_ON_HOST
from vllm_cann.config.options import (
    Also,
    Count,
    FileName,
    Only,
    OptionGroup,
    OptionSource,
    PositiveCount,
    given_keys,
    source_of,
)

RECORD_VARIABLE = "EXPERT_MAP_RECORD"
MLP_VARIABLE = "VLLM_ASCEND_ENABLE_MLP_OPTIMIZE"
OLDEST_HEAD_KEY = "lmhead_tp_size"  # ignored with TP, where the newer spellings are refused
RANKS_ON_HOST = "_ranks_on_host"  # stored, as vLLM resets a dense model's DP size in each rank

_Size = Annotated[int, Field(ge=-1, lt=2**31)]  # off below 2


class FineGrainedOptions(OptionGroup):
    lmhead_tensor_parallel_size: Annotated[
        _Size, Also("lmhead_tensor_parallel_size", OLDEST_HEAD_KEY)
    ] = 0
    """The number of DP ranks that the LM head is sharded across. 0 or 1 turns sharding off.
    `lmhead_tp_size` is ignored with TP."""
    oproj_tensor_parallel_size: Annotated[_Size, Also("oproj_tensor_parallel_size")] = 0
    """The number of DP ranks that attention's `o_proj` is sharded across."""
    mlp_tensor_parallel_size: _Size = 0
    """The number of DP ranks that the dense layers' MLPs are sharded across."""

    @property
    def sizes(self) -> dict[str, int]:
        """The number of ranks for each part that is sharded."""
        sizes = {name.partition("_")[0]: getattr(self, name) for name in type(self).model_fields}
        return {part: size for part, size in sizes.items() if size > 1}


class EPLBOptions(OptionGroup):
    dynamic_eplb: Annotated[bool, Also("dynamic_eplb", "DYNAMIC_EPLB")] = False
    """Turns on EPLB, which moves experts between ranks while serving. vLLM's `--enable-eplb` turns
    it on too."""
    mode: Literal["dynamic", "static"] = "dynamic"
    """With `static`, experts are placed as `expert_placement_path` says, and never move."""
    expert_placement_path: FileName | None = None
    """A [placement file](parallelism.md#the-placement-file). In `static` mode, every node reads the
    file. Otherwise rank 0 writes each new placement to it."""
    expert_map_path: Annotated[FileName | None, Also("expert_map_path")] = None
    """An [expert map](parallelism.md#the-map-file) with the initial placement. Every node needs the
    file."""
    expert_map_record_path: Annotated[FileName | None, Also("expert_map_record_path")] = None
    """The file to which rank 0 writes each new placement and the measured loads. Without
    `dynamic_eplb`, placements are recorded but no expert moves."""
    num_redundant_experts: Annotated[Count, Also("init_redundancy_expert")] = 0
    """The number of expert replicas to add, over all ranks. With 0, the fewest that give every rank
    equally many experts."""
    expert_heat_collection_interval: Annotated[
        PositiveCount, Also("num_iterations_eplb_update")
    ] = 600
    """The number of steps over which expert load is counted."""
    algorithm_execution_interval: Annotated[Count, Also("num_wait_worker_iterations")] = 50
    """The number of steps that are served while the new placement is computed."""
    gate_eplb: Annotated[bool, Also("gate_eplb")] = False
    """Rebalances the experts only once."""

    @property
    def counts_load(self) -> bool:
        return bool(self.dynamic_eplb or self.expert_map_record_path or self.expert_placement_path)

    @property
    def has_placement_by_layer(self) -> bool:
        return self.counts_load or self.expert_map_path is not None

    def under_mode(self) -> "EPLBOptions":
        """These options with `mode` applied: `expert_map_path` is the file to read, and the other
        paths are files to write."""
        if self.mode != "static":
            return self
        static = {
            "dynamic_eplb": False,
            "expert_map_path": self.expert_placement_path or self.expert_map_path,
            "expert_placement_path": None,
        }
        return self.model_copy(update=static)


class ParallelOptions(OptionGroup):
    moe_comm_method: Literal["auto", "all_gather", "all_to_all", "mc2"] = "auto"
    """[How tokens reach experts](parallelism.md#how-tokens-reach-experts). With `mc2`, a step that
    is too large for MC2 uses another method."""
    enable_shared_expert_dp: bool = False
    """Every TP rank holds the shared experts whole, and runs them on its share of the tokens. This
    uses more memory and less communication."""
    multistream_overlap_shared_expert: Annotated[
        bool,
        Also(
            "torchair_graph_config.enable_multistream_moe",
            "torchair_graph_config.enable_multistream_shared_expert",
        ),
    ] = False
    """Shared experts run on a second stream while tokens are dispatched to the routed experts. This
    does not apply on `cpu`, or in a graph that uses `all_to_all`."""
    enable_flashcomm1: Annotated[
        bool, Also("VLLM_ASCEND_ENABLE_FLASHCOMM1", "VLLM_ASCEND_ENABLE_FLASHCOMM")
    ] = False
    """Turns on [FlashComm1](parallelism.md#flashcomm1), which is sequence parallelism across the TP
    ranks."""
    enable_dbo: Annotated[bool, Also("VLLM_ASCEND_ENABLE_DBO")] = False
    """Turns on [dual-batch overlap](parallelism.md#dual-batch-overlap) (DBO). vLLM's `--enable-dbo`
    turns it on too."""
    finegrained_tp_config: FineGrainedOptions = FineGrainedOptions()
    mlp_over_all_ranks: Annotated[bool, Only(MLP_VARIABLE)] = False
    """Makes the DP size the default of `mlp_tensor_parallel_size`."""
    eplb_config: EPLBOptions = EPLBOptions()
    wants_a_recording: Annotated[bool, Only(RECORD_VARIABLE)] = False
    """Accepted for compatibility. `expert_map_record_path` alone turns recording on."""

    @classmethod
    def of(
        cls, config: VllmConfig, environment: Mapping[str, str] = os.environ
    ) -> "ParallelOptions":
        parallel = config.parallel_config
        keys = {**source_of(config).keys}
        if parallel.tensor_parallel_size > 1:
            keys.pop(OLDEST_HEAD_KEY, None)
        options = cls.read(OptionSource(keys, environment))
        options = options.model_copy(update={"eplb_config": options.eplb_config.under_mode()})
        if options.mlp_over_all_ranks and "mlp" not in options.finegrained_tp_config.sizes:
            size = {"mlp_tensor_parallel_size": parallel.data_parallel_size}
            sizes = options.finegrained_tp_config.model_copy(update=size)
            return options.model_copy(update={"finegrained_tp_config": sizes})
        return options


def adopt_vllm_options(config: VllmConfig) -> None:
    """Moves vLLM's DBO and EPLB settings to the plugin's options, and turns vLLM's off, since its
    implementations need CUDA."""
    parallel = config.parallel_config
    keys = given_keys(config)
    if parallel.enable_dbo:
        parallel.enable_dbo = False
        keys["enable_dbo"] = True
    if parallel.enable_eplb:
        vllm_eplb = parallel.eplb_config
        adopted = {
            "dynamic_eplb": True,
            "num_redundant_experts": vllm_eplb.num_redundant_experts,
            "expert_heat_collection_interval": vllm_eplb.step_interval,
        }
        is_static = ParallelOptions.read(OptionSource(keys, {})).eplb_config.mode == "static"
        if is_static or not vllm_eplb.rebalance:
            adopted = {"num_redundant_experts": vllm_eplb.num_redundant_experts}
        explicit = set(ParallelOptions.given(OptionSource(keys, {})))
        explicit.discard("eplb_config.dynamic_eplb")
        adopted = {name: adopted[name] for name in adopted if f"eplb_config.{name}" not in explicit}
        given = keys.get("eplb_config", {})
        keys["eplb_config"] = adopted | given if isinstance(given, dict) else given
        parallel.enable_eplb = False
        vllm_eplb.num_redundant_experts = 0
    ranks = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
    if parallel.distributed_executor_backend == "external_launcher":
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", parallel.world_size))
    elif "VLLM_DP_SIZE" in os.environ:  # a program for each DP rank
        ranks = parallel.local_world_size * parallel.data_parallel_size
    if ranks > 1:
        keys.setdefault(RANKS_ON_HOST, ranks)
    if keys != given_keys(config):
        config.additional_config = keys


def can_use_dbo(model: ModelConfig) -> bool:
    return model.use_mla and not model.is_multimodal_model


def ranks_on_host(config: VllmConfig) -> int:
    """The number of ranks on this host. Under Ray, all ranks are assumed to share one host."""
    return int(given_keys(config).get(RANKS_ON_HOST, 1)) * int(os.environ.get(SERVERS_ON_HOST, 1))
