"""Planning where experts go.

A plan starts from the current placement, because every expert that moves is a transfer of weights.
It gives the redundant slots to the hottest experts, then swaps experts off the busiest rank.
"""

import heapq

import numpy as np
from numpy.typing import NDArray

from vllm_cann.eplb.expert_map import Loads, Placement

_Floats = NDArray[np.float64]

WORTHWHILE = 0.05  # a layer's peak must fall by more than this share
_BALANCED_RATIO = 1.02  # peak / mean; below it, swaps would chase the noise in the counts
_SMALLEST_GAIN = 0.001  # of the peak, for one swap
_FREE = -1


def rank_loads(loads: Loads, placement: Placement) -> _Floats:
    """Each rank's load, as [layers, ranks]. An expert's replicas share its load equally."""
    result = np.empty(placement.shape[:2])
    for layer, (load, held) in enumerate(zip(loads, placement, strict=True)):
        result[layer] = (load[held] / np.bincount(held.ravel())[held]).sum(axis=1)
    return result


def plan(loads: Loads, current: Placement) -> Placement:
    """The new placement, as [layers, ranks, slots].

    A layer is left as it is unless its plan is valid and lowers the peak load enough.
    """
    loads = loads.astype(np.float64)
    planned = current.copy()
    experts = loads.shape[1]
    before = rank_loads(loads, current)
    # Only a user's map has more slots on a rank than experts. Any plan would repeat an expert.
    if current.shape[2] > experts:
        return planned
    peaks = before.max(axis=1)
    goals = peaks * (1 - WORTHWHILE)
    for layer in np.flatnonzero(before.mean(axis=1) < goals):
        proposal = _propose(loads[layer], current[layer])
        peak = rank_loads(loads[layer, None], proposal[None]).max()
        if peak < goals[layer] and is_sound(current[layer], proposal, experts):
            planned[layer] = proposal
    return planned


def is_sound(old: Placement, new: Placement, experts: int) -> bool:
    """Whether one layer, [ranks, slots], can go from `old` to `new` by transfers between ranks."""
    if not np.array_equal(np.unique(new), np.arange(experts)):
        return False
    has_duplicates = (np.diff(np.sort(new, axis=1), axis=1) == 0).any()
    changes_slot = (_among(new, old) & (new != old)).any()
    return not has_duplicates and not changes_slot


def _among(these: Placement, those: Placement) -> NDArray[np.bool_]:
    """For each slot of `these`, whether the same rank of `those` holds its expert."""
    return np.asarray((these[:, :, None] == those[:, None, :]).any(axis=2))


def _propose(load: _Floats, old: Placement) -> Placement:
    replicas = _count_replicas(load, old)
    share = load / replicas
    new = _free_surplus(old, replicas, share)
    _fill(new, replicas, share)
    return _keep_slots(old, _swap_until_even(new, share))


def _count_replicas(load: _Floats, old: Placement) -> Placement:
    """Counts each expert's replicas.

    Each redundant slot goes to the expert with the most load on a replica, up to one replica a
    rank.
    """
    weights = load.tolist()
    replicas = [1] * len(load)
    present = np.bincount(old.ravel(), minlength=len(load)).tolist()
    # On a tie, an expert that already has the replica comes first.
    queue = [(-weight, present[expert] <= 1, expert) for expert, weight in enumerate(weights)]
    heapq.heapify(queue)
    for _ in range(old.size - len(load)):
        expert = heapq.heappop(queue)[2]
        replicas[expert] = count = replicas[expert] + 1
        if count < len(old):
            heapq.heappush(queue, (-weights[expert] / count, present[expert] <= count, expert))
    return np.array(replicas, dtype=np.int64)


def _free_surplus(old: Placement, replicas: Placement, share: _Floats) -> Placement:
    """Frees the slots of surplus replicas. The least loaded ranks keep theirs, one to a rank."""
    rows = old.tolist()
    wanted = replicas.tolist()
    for rank in np.argsort(share[old].sum(axis=1), kind="stable"):
        row = rows[rank]
        seen = set()
        for slot, expert in enumerate(row):
            if wanted[expert] and expert not in seen:
                wanted[expert] -= 1
                seen.add(expert)
            else:
                row[slot] = _FREE
    return np.array(rows, dtype=np.int64)


def _fill(new: Placement, replicas: Placement, share: _Floats) -> None:
    """Puts the missing replicas, heaviest first, on the least loaded ranks with a free slot."""
    taken = new != _FREE
    rows = new.tolist()
    shares = share.tolist()
    totals = (share[new] * taken).sum(axis=1).tolist()
    experts = np.arange(len(replicas))
    missing = np.repeat(experts, replicas - np.bincount(new[taken], minlength=len(replicas)))
    open_ranks = [rank for rank, row in enumerate(rows) if _FREE in row]
    for expert in sorted(missing.tolist(), key=lambda expert: -shares[expert]):
        open_ranks.sort(key=totals.__getitem__)
        rank = next((rank for rank in open_ranks if expert not in rows[rank]), open_ranks[0])
        if expert in rows[rank]:
            # Every open rank has this expert. A full rank takes it, and hands over another.
            full = next(other for other, row in enumerate(rows) if expert not in row)
            handed = next(held for held in rows[full] if held not in rows[rank])
            rows[full][rows[full].index(handed)] = expert
            totals[full] += shares[expert] - shares[handed]
            expert = handed
        rows[rank][rows[rank].index(_FREE)] = expert
        totals[rank] += shares[expert]
        if _FREE not in rows[rank]:
            open_ranks.remove(rank)
    new[:] = rows


def _swap_until_even(start: Placement, share: _Floats) -> Placement:
    """Repeats the swap that most lowers the busiest rank's load, until no swap helps."""
    ranks, slots = start.shape
    new = start.copy()
    weight = share[start]
    holds = np.zeros((len(share), ranks), dtype=bool)
    holds[new, np.arange(ranks)[:, None]] = True
    totals = weight.sum(axis=1)
    best = start
    best_peak = totals.max()
    goal = totals.mean() * _BALANCED_RATIO
    while best_peak > goal:
        top = totals.argmax()
        # [slot of the busiest rank, other rank, slot of that one]
        shed = weight[top, :, None, None] - weight
        gain = np.minimum(shed, (totals[top] - totals)[:, None] - shed)
        gain[holds[new[top], :, None] | holds[:, top][new]] = 0
        slot, place = divmod(int(gain.argmax()), ranks * slots)
        other, other_slot = divmod(place, slots)
        if gain[slot, other, other_slot] <= _SMALLEST_GAIN * totals[top]:
            break
        outgoing = new[top, slot]
        incoming = new[other, other_slot]
        for rank, at, out, into in (
            (top, slot, outgoing, incoming),
            (other, other_slot, incoming, outgoing),
        ):
            new[rank, at] = into
            weight[rank, at] = share[into]
            holds[out, rank] = False
            holds[into, rank] = True
            totals[rank] += share[into] - share[out]
        # Last swaps that leave the peak where it was would move weights for nothing.
        if (peak := totals.max()) < best_peak:
            best = new.copy()
            best_peak = peak
    return best


def _keep_slots(old: Placement, new: Placement) -> Placement:
    """An expert that left a rank and came back during the search gets its old slot again."""
    same = old[:, :, None] == old[:, None, :]
    is_first = same.argmax(axis=2) == np.arange(old.shape[1])
    result = old.copy()
    result[~(_among(old, new) & is_first)] = new[~_among(new, old)]
    return result
