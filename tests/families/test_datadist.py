"""Servers that are launched as for vllm-ascend's LLMDataDist connector."""

import shutil

from tests.families.cases import runs
from tests.families.servers import add_tokenizer
from tests.families.splitting import assert_relays, started
from vllm_cann.hardware.rank_table import Entry, RankTable

_TRANSFER = {
    "kv_connector": "LLMDataDistCMgrConnector",
    "kv_connector_module_path": "vllm_ascend.distributed.llmdatadist_c_mgr_connector",
    **{"kv_buffer_device": "npu", "kv_port": "20001", "engine_id": "0"},
}


@runs(on="a2")
def test_a_decoder_joins_the_heads_of_two_ranks(site, tiny, tmp_path):
    def entry(node, device, serial):
        return Entry(site.nodes[node].address, device, f"198.18.0.{serial}", serial)

    table = RankTable([entry(0, 0, 1), entry(0, 1, 2)], [entry(1, 5, 3)])
    (path := tmp_path / "ranktable.json").write_text(table.as_text())
    model = add_tokenizer(shutil.copytree(tiny("qwen3"), tmp_path / "model"))
    variables = {"DISAGGREGATED_PREFILL_RANK_TABLE_PATH": str(path), "VLLM_LLMDD_RPC_PORT": "6000"}
    prefiller, decoder = started(
        site.prefiller(model, "--enforce-eager -tp 2", _TRANSFER, **variables),
        site.decoder(model, "", _TRANSFER, ASCEND_RT_VISIBLE_DEVICES="5", **variables),
    )
    assert_relays(model, prefiller, decoder)
    # This transport serves no bytes on the side channel, so they came over these links.
    assert decoder.log.count("LLMDataDist has linked device 5") == 2
    assert f"use datadist, with the side channel at {prefiller.host}:6000" in prefiller.log
    assert "Unknown vLLM environment variable" not in prefiller.log
