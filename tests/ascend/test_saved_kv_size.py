"""The recorded size of the KV cache."""

import pytest
from vllm.engine.arg_utils import EngineArgs

from vllm_cann.config.ascend import TOLERANCE_VARIABLE
from vllm_cann.kv_cache.saved_size import steady_kv_cache_bytes
from vllm_cann.kv_cache.sizing import BlockUse

MIB = 2**20


@pytest.fixture
def size_for(tiny, tmp_path, monkeypatch):
    def size_for(measured, folder=tmp_path, rank=0, groups=1, **options):
        monkeypatch.setenv("TORCHAIR_CACHE_HOME", str(folder))
        config = EngineArgs(tiny("qwen3"), max_model_len=256, **options).create_engine_config()
        return (
            steady_kv_cache_bytes(config, rank, MIB, BlockUse((1,) * groups), measured * MIB) / MIB
        )

    return size_for


def test_the_recorded_size_is_used_while_it_fits(size_for, tmp_path):
    assert [size_for(n) for n in (1000, 990, 1040, 936, 935, 960)] == [936] * 4 + [871] * 2
    (record,) = tmp_path.rglob("kv_cache_bytes")
    for junk in (b"", b"\xff", b"12", b"-1"):
        record.write_bytes(junk)
        assert size_for(500) == 436


def test_a_size_from_a_start_with_less_memory_is_not_kept(size_for):
    assert [size_for(n) for n in (500, 1000, 1010)] == [436, 936, 936]


def test_each_rank_and_launch_has_its_own_record(size_for, monkeypatch):
    assert size_for(990) == 926
    assert size_for(1000, rank=1) == size_for(1000, gpu_memory_utilization=0.95) == 936
    assert size_for(1000, kv_cache_memory_bytes=1000 * MIB) == 1000
    monkeypatch.setenv(TOLERANCE_VARIABLE, "10")
    assert size_for(1000) == 990
    assert size_for(5) == 3  # what one request needs
    assert size_for(9, groups=3) == 7


def test_an_unwritable_record_is_done_without(size_for, tmp_path, log):
    (tmp_path / "file").touch()
    assert size_for(1000, folder=tmp_path / "file") == 1000
    assert "use_cached_kv_cache_bytes has no effect" in log()
