"""The launch lines of vllm-ascend's tutorials, as far as their configuration. That is made as for a
dry run, since their other nodes do not exist. `check/` starts them too, which takes minutes."""

import re

import pytest

from tests.check.architectures import save_those_in
from tests.check.launches import LAUNCHES, REFUSED
from tests.families.cases import runs
from tests.lines import configure_server
from vllm_cann import LaunchError
from vllm_cann.config import DRY_RUN
from vllm_cann.config.kv_transfer import TransferOptions
from vllm_cann.config.parallel import ParallelOptions

_SPLIT = "VLLM_USE_V1 VLLM_RPC_TIMEOUT"
_OLD_SPLIT = "VLLM_USE_V1 kv_port"
STALE = {
    **dict.fromkeys(("mooncake-decoder", "layerwise-prefiller", "layerwise-decoder"), _SPLIT),
    **dict.fromkeys(("qwen3-30b-decoder", "qwen3-30b-prefiller"), _OLD_SPLIT),
    "mooncake-prefiller": f"{_SPLIT} recompute_scheduler_enable",
    "qwen3-32b-throughput": "weight_prefetch_config pa_shape_list",
    "glm": "VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE ascend_fusion_config",
    "minimax": "enable_fused_mc2",
    "embedding-310p": "fuse_norm_quant",
    "torchair": "VLLM_USE_V1",
    "datadist-decoder": f"{_OLD_SPLIT} enable_multistream_mla enable_super_kernel",
    "datadist-prefiller": f"{_OLD_SPLIT} enable_prefill_optimizations",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def configure(folder, monkeypatch):
    def configure(name):
        line = LAUNCHES[name][2].replace("--model ", "")
        save_those_in(line, folder)
        monkeypatch.chdir(folder)
        monkeypatch.setenv(DRY_RUN, "1")
        variables, model, flags = re.fullmatch(r"((?:\w+=\S+ )*)(\S+)(.*)", line).groups()
        return configure_server(model, variables + flags, monkeypatch)

    return configure


def cases(names):
    return [pytest.param(name, marks=runs(*[LAUNCHES[name][0]] * 2)) for name in names]


@pytest.mark.parametrize("name", cases(name for name in LAUNCHES if name not in REFUSED))
def test_a_launch_is_configured_with_one_warning_for_each_stale_name(configure, log, name):
    configure(name)
    warned = re.findall(r"(\w+) has no effect", log())
    warned += re.findall(r"Unknown vLLM environment variable detected: (\w+)", log())
    assert sorted(warned) == sorted(STALE.get(name, "").split())
    assert "Did you mean" not in log()


@pytest.mark.parametrize("name", cases(REFUSED))
def test_a_launch_is_refused_for_its_reason(configure, name):
    with pytest.raises(LaunchError, match=REFUSED[name]):
        configure(name)


@runs("a3", "a3")
def test_a_decoder_gets_its_port_and_head_groups(configure):
    config = configure("mooncake-decoder")
    transfer = TransferOptions.of(config)
    assert (transfer.port, transfer.returns_preempted) == (30201, True)
    assert ParallelOptions.of(config).finegrained_tp_config.sizes == {"lmhead": 16}
