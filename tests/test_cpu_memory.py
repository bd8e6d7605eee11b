"""The memory of large products on cpu."""

import torch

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
