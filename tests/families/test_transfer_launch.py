"""What a launch with --kv-transfer-config becomes, and what it is told."""

import json
import pickle
from dataclasses import replace

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.engines import configure
from vllm_cann import LaunchError
from vllm_cann.config.failure_policy import is_policy_given
from vllm_cann.config.kv_transfer import MODULE, TransferOptions

_FAIL, _RECOMPUTE = ({"kv_load_failure_policy": policy} for policy in ("fail", "recompute"))


@pytest.fixture
def launch(tiny, monkeypatch):
    def launch(keys=None, variables=None, model=None, extra=None, **options):
        for name, value in (variables or {}).items():
            monkeypatch.setenv(name, value)
        given = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"}
        given |= {"kv_connector_extra_config": extra or {}} | (keys or {})
        transfer = KVTransferConfig(**given)
        return configure(model or tiny("qwen3"), kv_transfer_config=transfer, **options)

    return launch


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("MooncakeConnectorV1", None),
        ("MooncakeConnectorV2", None),
        ("MooncakePullConnector", None),
        ("MooncakePushConnector", None),
        ("MooncakeConnector", "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_connector"),
        ("MooncakeLayerwiseConnector", "vllm_ascend.distributed.mooncake_layerwise_connector"),
    ],
)
def test_vllm_ascends_names_lead_to_the_connector(launch, log, name, module):
    sizes = {"dp_size": 1, "tp_size": 1}
    keys = {"kv_connector": name, "kv_connector_module_path": module}
    config = launch(keys, extra={"prefill": sizes, "decode": sizes})
    assert KVConnectorFactory.get_connector_class(config.kv_transfer_config).__module__ == MODULE
    assert TransferOptions.of(config).transport == "mooncake" and "no effect" not in log()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"extra": {"transport": "udp"}}, "kv_connector_extra_config.transport cannot be 'udp'"),
        ({"extra": {"prefill": {"tp_size": 0}}}, "prefill.tp_size cannot be 0"),
        ({"extra": {"tls_config": {"ssl_enable": True}}}, "tls_config is not supported"),
        ({"extra": {"mooncake_protocol": "ascend"}}, "ascend needs a card"),
        ({"variables": {"VLLM_API_KEY": "key"}}, "Mooncake's ports check none"),
        ({"keys": {"kv_port": 70000}}, "port 70000, which does not exist"),
        ({"keys": {"kv_connector": "LLMDataDistCMgrConnector"}}, "needs an A2 or an A3"),
        ({"variables": {"ASCEND_TRANSFER_TIMEOUT": "soon"}}, "TIMEOUT cannot be 'soon'"),
        ({"variables": {"PHYSICAL_DEVICES": "0;1"}}, "PHYSICAL_DEVICES cannot be '0;1'"),
        (
            {"variables": {"PHYSICAL_DEVICES": "4,5,6"}, "tensor_parallel_size": 4},
            "lists 3 devices for 4 ranks",
        ),
        ({"enable_sleep_mode": True}, "--enable-sleep-mode would unmap"),
        ({"additional_config": {"recompute_scheduler_enable": "maybe"}}, "cannot be 'maybe'"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_by_name(launch, given, words):
    with pytest.raises(LaunchError, match=words):
        launch(**given)


@pytest.mark.parametrize(
    ("keys", "extra", "policy"),
    [
        ({}, {}, "recompute"),
        (_FAIL, {}, "fail"),
        ({}, _FAIL, "fail"),
        (_RECOMPUTE, {}, "recompute"),
    ],
)
def test_a_failure_policy_is_honoured(launch, keys, extra, policy):
    assert launch(keys, extra=extra).kv_transfer_config.kv_load_failure_policy == policy


def test_a_given_policy_is_told_from_vllms_default():
    """The contract with vLLM and pydantic, which keep no record of it themselves."""
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for keys in {}, _FAIL:
        parsed = parser.parse_args(["--kv-transfer-config", json.dumps(keys)]).kv_transfer_config
        for config in parsed, KVTransferConfig(**keys), pickle.loads(pickle.dumps(parsed)):
            assert config.kv_load_failure_policy == "fail"
            assert is_policy_given(config) == bool(keys)


def test_mooncake_may_be_chosen_despite_a_key(launch):
    config = launch(variables={"VLLM_API_KEY": "key"}, extra={"transport": "mooncake"})
    assert TransferOptions.of(config).transport == "mooncake"


def test_a_model_with_states_is_refused(launch, models):
    with pytest.raises(LaunchError, match="its states are not transferred"):
        launch(model=models("Qwen3-Next"))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"extra": {"use_ascend_direct": True}}, "use_ascend_direct has no effect"),
        ({"extra": {"prefill": {"tp_size": 8}}}, "Peers are told the real size, 1"),
        ({"additional_config": {"recompute_scheduler_enable": True}}, "It is for a decoder"),
        ({"keys": _FAIL, "extra": _RECOMPUTE}, "key of that name goes before it"),
        ({"variables": {"PHYSICAL_DEVICES": "4"}}, "PHYSICAL_DEVICES has no effect"),
    ],
    ids=str,
)
def test_an_option_without_effect_is_warned_about(launch, log, given, words):
    launch(**given)
    assert words in log()


def test_limits_and_places_follow_the_variables(launch, log):
    variables = {"VLLM_LLMDD_ABORT_REQUEST_TIMEOUT": "120", "PHYSICAL_DEVICES": "4,5,6,7"}
    config = launch({"kv_port": 30000}, variables, tensor_parallel_size=2)
    config.parallel_config.data_parallel_index = 1
    config.parallel_config.data_parallel_rank_local = 1
    options = TransferOptions.of(config)
    assert (options.lease_seconds, options.link_seconds, options.port) == (120, 33.064, 30002)
    assert options.mooncake_name("host", 1) == "host"
    assert replace(options, mooncake_protocol="ascend").mooncake_name("host", 1) == "host:0:npu_7"
    assert "Unknown vLLM environment variable" not in log()
