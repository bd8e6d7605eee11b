"""The options for several ranks, in every spelling that vllm-ascend has had. They hold on all
devices."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError
from vllm.config import ModelConfig, VllmConfig

from vllm_cann.errors import LaunchError
from vllm_cann.settings.environment import SERVERS_ON_HOST
from vllm_cann.settings.groups import Group, given_keys

DYNAMIC_VARIABLE, RECORD_VARIABLE = "DYNAMIC_EPLB", "EXPERT_MAP_RECORD"
MLP_VARIABLE = "VLLM_ASCEND_ENABLE_MLP_OPTIMIZE"
RANKS_ON_HOST = "_ranks_on_host"  # noted in the configuration, as a dense DP rank forgets its peers

# Other spellings, and where each belongs. A later one overrides an earlier one.
VARIABLES = {
    "VLLM_ASCEND_ENABLE_FLASHCOMM": "enable_flashcomm1",
    "VLLM_ASCEND_ENABLE_FLASHCOMM1": "enable_flashcomm1",
    "VLLM_ASCEND_ENABLE_DBO": "enable_dbo",
    MLP_VARIABLE: "mlp_over_all_ranks",
    DYNAMIC_VARIABLE: "eplb_config.dynamic_eplb",
    RECORD_VARIABLE: "wants_a_recording",
}
LEGACY_KEYS = {
    "lmhead_tp_size": "finegrained_tp_config.lmhead_tensor_parallel_size",
    "lmhead_tensor_parallel_size": "finegrained_tp_config.lmhead_tensor_parallel_size",
    "oproj_tensor_parallel_size": "finegrained_tp_config.oproj_tensor_parallel_size",
    "dynamic_eplb": "eplb_config.dynamic_eplb",
    "expert_map_path": "eplb_config.expert_map_path",
    "expert_map_record_path": "eplb_config.expert_map_record_path",
    "init_redundancy_expert": "eplb_config.num_redundant_experts",
    "num_iterations_eplb_update": "eplb_config.expert_heat_collection_interval",
    "num_wait_worker_iterations": "eplb_config.algorithm_execution_interval",
    "gate_eplb": "eplb_config.gate_eplb",
}
TORCHAIR_KEYS = "enable_multistream_moe", "enable_multistream_shared_expert"

_Size = Annotated[int, Field(ge=-1)]  # off below 2


class FineGrainedOptions(Group):
    lmhead_tensor_parallel_size: _Size = 0
    oproj_tensor_parallel_size: _Size = 0
    mlp_tensor_parallel_size: _Size = 0

    @property
    def sizes(self) -> dict[str, int]:
        """Of the parts that are divided."""
        sizes = {name.partition("_")[0]: getattr(self, name) for name in type(self).model_fields}
        return {part: size for part, size in sizes.items() if size > 1}


class BalancingOptions(Group):
    dynamic_eplb: bool = False
    expert_map_path: Path | None = None
    expert_map_record_path: Path | None = None
    num_redundant_experts: NonNegativeInt = 0
    expert_heat_collection_interval: PositiveInt = 600
    algorithm_execution_interval: NonNegativeInt = 50
    gate_eplb: bool = False

    @property
    def counts_load(self) -> bool:
        return self.dynamic_eplb or self.expert_map_record_path is not None

    @property
    def has_placement_by_layer(self) -> bool:
        return self.counts_load or self.expert_map_path is not None


class ParallelOptions(Group):
    moe_comm_method: Literal["auto", "all_gather", "all_to_all", "mc2"] = "auto"
    enable_shared_expert_dp: bool = False
    multistream_overlap_shared_expert: bool = False
    enable_flashcomm1: bool = False
    enable_dbo: bool = False
    finegrained_tp_config: FineGrainedOptions = FineGrainedOptions()
    eplb_config: BalancingOptions = BalancingOptions()
    # Only variables set these.
    mlp_over_all_ranks: bool = False
    wants_a_recording: bool = False

    @classmethod
    def known_keys(cls) -> set[str]:
        only_variables = {VARIABLES[MLP_VARIABLE], VARIABLES[RECORD_VARIABLE]}
        return {*cls.model_fields, *LEGACY_KEYS, RANKS_ON_HOST} - only_variables

    @classmethod
    def of(
        cls, config: VllmConfig, environment: Mapping[str, str] = os.environ
    ) -> "ParallelOptions":
        values, spellings = _gather(given_keys(config), environment)
        options = cls._parse(values, spellings)
        if options.mlp_over_all_ranks and "mlp" not in options.finegrained_tp_config.sizes:
            size = config.parallel_config.data_parallel_size
            values["finegrained_tp_config.mlp_tensor_parallel_size"] = size
            return cls._parse(values, spellings)
        return options

    @classmethod
    def _parse(cls, values: dict[str, Any], spellings: dict[str, str]) -> "ParallelOptions":
        nested: dict[str, Any] = {}
        for path, value in values.items():
            group, _, key = path.rpartition(".")
            if isinstance(place := nested.setdefault(group, {}) if group else nested, dict):
                place[key] = value
        try:
            return cls.model_validate(nested)
        except ValidationError as error:
            lines = (
                f"{spellings['.'.join(map(str, problem['loc']))]} cannot be {problem['input']!r}. "
                f"{problem['msg']}."
                for problem in error.errors()
            )
            raise LaunchError("\n".join(lines)) from None


def _gather(
    keys: dict[str, Any], environment: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Each option's value, and how the user spelled it, by its dotted path."""
    flag = "--additional-config"
    found: list[tuple[str, str, Any]]
    found = [(path, name, environment.get(name, "").strip()) for name, path in VARIABLES.items()]
    if isinstance(torchair := keys.get("torchair_graph_config"), dict):
        path = "multistream_overlap_shared_expert"
        found += ((path, f"{flag} {key}", torchair.get(key) or None) for key in TORCHAIR_KEYS)
    found += ((path, f"{flag} {key}", keys.get(key)) for key, path in LEGACY_KEYS.items())
    for key in ParallelOptions.known_keys() & ParallelOptions.model_fields.keys() & keys.keys():
        is_group = isinstance(keys[key], dict) and key.endswith("_config")
        given = {f"{key}.{k}": v for k, v in keys[key].items()} if is_group else {key: keys[key]}
        found += ((path, f"{flag} {path}", value) for path, value in given.items())
    found = [entry for entry in found if entry[2] not in (None, "")]
    return {path: value for path, _, value in found}, {path: name for path, name, _ in found}


def adopt_vllm_options(config: VllmConfig) -> None:
    """Turn vLLM's own switches into ours, and off: what they start is made for CUDA."""
    parallel, keys = config.parallel_config, given_keys(config)
    if parallel.enable_dbo:
        parallel.enable_dbo, keys["enable_dbo"] = False, True
    if parallel.enable_eplb:
        theirs = parallel.eplb_config
        ours = {
            "dynamic_eplb": True,
            "num_redundant_experts": theirs.num_redundant_experts,
            "expert_heat_collection_interval": theirs.step_interval,
        }
        given = keys.get("eplb_config", {})
        keys["eplb_config"] = ours | given if isinstance(given, dict) else given
        parallel.enable_eplb, theirs.num_redundant_experts = False, 0
    ranks = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
    if parallel.distributed_executor_backend == "external_launcher":
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", parallel.world_size))
    elif "VLLM_DP_SIZE" in os.environ:  # a program for each DP rank
        ranks = parallel.local_world_size * parallel.data_parallel_size
    if ranks > 1:
        keys.setdefault(RANKS_ON_HOST, ranks)
    if keys != given_keys(config):
        config.additional_config = keys


def can_overlap_halves(model: ModelConfig) -> bool:
    return model.use_mla and not model.is_multimodal_model


def ranks_on_host(config: VllmConfig) -> int:
    """Under Ray, as if there were one host."""
    return int(given_keys(config).get(RANKS_ON_HOST, 1)) * int(os.environ.get(SERVERS_ON_HOST, 1))
