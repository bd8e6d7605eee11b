"""What the model finds in its input buffers."""

import numpy as np

from vllm_cann.device import current_backend
from vllm_cann.kv_cache.allocator import CacheGroup
from vllm_cann.model_runner.input_buffers import ExtraInputs, InputBuffers
from vllm_cann.model_runner.request_state import InputBatch, RequestState


def test_padding_names_no_block_of_an_earlier_batch():
    """A KV transfer may be filling that block by now."""
    ops = current_backend()
    requests = RequestState(ops, capacity=4, max_length=16, groups=[CacheGroup(("layer",), 16)])
    requests.block_tables[0][:, 0] = 5, 6, 7, 8
    buffers = InputBuffers(ops, requests, 4, ExtraInputs())
    for count, blocks in (4, [5, 6, 7, 8]), (1, [5, 0, 0, 0]):
        rows = np.arange(count)
        batch = InputBatch([], rows, np.arange(count + 1), np.ones_like(rows), rows[:0], rows[:0])
        buffers.stage(batch, padded_tokens=4)
        assert buffers.for_model(4).batches["layer"].block_table[:, 0].tolist() == blocks
