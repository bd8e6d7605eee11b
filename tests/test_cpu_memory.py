"""The memory of large products and of the KV cache on cpu."""

import mmap
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.engines import (
    ON_CPU,
    engine,
    generate,
    greedy,
    runner_of,
    save_tiny,
    scheduler_of,
    worker_of,
)
from vllm_cann.backends.cpu.memory import return_freed_memory, transient

LOGITS = (256, 49152), torch.float32


def test_large_pages_are_reused_once_their_last_view_has_gone():
    return_freed_memory()
    view = transient(*LOGITS)[1:].fill_(7)
    other = transient(*LOGITS)
    assert not other.any() and (view == 7).all()
    del view
    assert (transient(*LOGITS)[1:] == 7).all()  # new pages would hold zeros
    return_freed_memory()
    assert not transient(*LOGITS).any()


def has_memory(tensor):
    """Whether the page with a tensor's last byte is in memory."""
    with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        pagemap.seek((tensor.data_ptr() + tensor.nbytes - 1) // mmap.PAGESIZE * 8)
        return pagemap.read(8)[7] >= 128


@pytest.mark.skipif(not ON_CPU, reason="a card's cache has its memory from the start")
def test_an_idle_engine_gives_memory_to_the_next_blocks_only(tmp_path):
    with engine(save_tiny("qwen3", tmp_path), num_gpu_blocks_override=2**15) as llm:
        keys = next(iter(runner_of(llm).kv_caches.by_layer().values())).keys
        blocks_per_huge_page = 2**21 // keys[0].nbytes
        # Use up the first huge page but for a few blocks.
        scheduler_of(llm).kv_cache_manager.block_pool.get_new_blocks(blocks_per_huge_page - 9)
        generate(llm, [[5, 6, 7]], greedy(2))
        llm.llm_engine.step()  # tells the worker that the request has finished
        worker_of(llm)._prefaulter.join()
        assert has_memory(keys[blocks_per_huge_page + 100])
        assert not has_memory(keys[3 * blocks_per_huge_page])


LAYERS = """
from resource import RUSAGE_SELF, getrusage
from vllm_cann.backends.cpu.memory import keep_freed_memory

def count_faults():
    before = getrusage(RUSAGE_SELF).ru_minflt
    for layer in range(8):
        [bytearray(8 << 20) for tensor in range(4)]
    print(getrusage(RUSAGE_SELF).ru_minflt - before)

count_faults()
keep_freed_memory()
count_faults()
"""


def test_activations_do_not_fault_in_every_layer():
    """In a new process, since an engine in this one may have changed glibc's settings."""
    output = subprocess.check_output([sys.executable, "-c", LAYERS], timeout=120)
    by_default, kept = map(int, output.split())
    assert kept < by_default / 4
