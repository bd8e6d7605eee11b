"""Choosing tokens. Logits are always float32."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from vllm_cann.ops.conformance.trial import Trial, assert_equal, guarded, require


def argmax(trial: Trial) -> None:
    logits = trial.random(5, 4099).float()
    logits[0, -1] = logits[1, 0] = logits[2, [7, 2000]] = 9
    logits[3] = -torch.inf
    assert_equal(
        trial.backend.argmax(guarded(trial.backend, logits)), trial.reference.argmax(logits)
    )


def top_k_top_p(use_k: bool, use_p: bool, trial: Trial) -> None:
    ops, size = trial.backend, 4099
    logits = trial.random(8, size, scale=3).float()  # 16-bit values have many ties
    logits[6, 5:] = -torch.inf
    logits[7] *= 0.01
    k = torch.tensor([1, 5, 50, 2000, size, size, 20, 900], dtype=torch.int32) if use_k else None
    p = torch.tensor([0.5, 0.9, 1.0, 0.95, 0.0, 0.8, 0.99, 0.3]) if use_p else None
    on_device = (None if limit is None else limit.to(ops.device) for limit in (k, p))
    kept = ops.top_k_top_p(guarded(ops, logits), *on_device)
    assert_equal(kept, trial.reference.top_k_top_p(logits, k, p))


def distribution(seeded: bool, trial: Trial) -> None:
    draws, ops = 20_000, trial.backend
    logits = trial.random(37).float()
    logits[[0, 20]] = -torch.inf
    seeds: Sequence[int | None] = range(draws) if seeded else [None] * draws
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tokens = ops.sample(logits.repeat(draws, 1).to(ops.device), seeds).cpu()
    counts, expected = tokens.bincount(minlength=37), logits.softmax(0) * draws
    require(counts[expected == 0].sum() == 0, "a forbidden token was drawn")
    chi_square = ((counts - expected).square() / expected)[expected > 0].sum()
    # With 34 degrees of freedom, a right sampler exceeds 80 about once in 70,000 runs.
    require(chi_square < 80, f"draws do not follow the softmax: chi-square is {chi_square:.0f}")


def seeding(trial: Trial) -> None:
    ops = trial.backend
    logits = trial.random(1, 5000).float().repeat(6, 1).to(ops.device)
    tokens = ops.sample(logits, [7, None, 2**64 - 2, 7, 7 + 2**40, 0]).tolist()
    alone = ops.sample(logits[:1], [2**64 - 2]).tolist()
    require(tokens[0] == tokens[3] and tokens[2] == alone[0], "a seed did not repeat its draw")
    require(len({tokens[0], tokens[2], tokens[4], tokens[5]}) == 4, "different seeds drew alike")


CHECKS: dict[str, Callable[[Trial], None]] = {
    "argmax": argmax,
    "top-k": partial(top_k_top_p, True, False),
    "top-p": partial(top_k_top_p, False, True),
    "top-k-top-p": partial(top_k_top_p, True, True),
    "sample-seeded": partial(distribution, True),
    "sample-unseeded": partial(distribution, False),
    "sample-repeats": seeding,
}
