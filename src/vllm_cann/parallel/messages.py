"""Short texts between ranks, on the host. torch's own way would unpickle them."""

import torch
import torch.distributed as dist
from vllm.distributed import GroupCoordinator, get_pp_group, get_tp_group

_LONGEST = 1024  # bytes; the rest is cut


def gather_texts(text: str, group: GroupCoordinator) -> list[str]:
    """Each rank's, in order."""
    if group.world_size == 1:
        return [text]
    own = bytearray(text.encode()[:_LONGEST].ljust(_LONGEST, b"\0"))
    texts = torch.empty(group.world_size, _LONGEST, dtype=torch.uint8, device="cpu")
    dist.all_gather_single(
        texts.view(-1), torch.frombuffer(own, dtype=torch.uint8), group.cpu_group
    )
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in texts.numpy()]


def first_problem(problem: str = "") -> str:
    """The first that any TP or PP rank of the engine has. All must call it."""
    for group in get_tp_group(), get_pp_group():
        problem = next(filter(None, gather_texts(problem, group)), "")
    return problem
