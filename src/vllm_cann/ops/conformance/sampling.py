"""Cases for sampling. Logits are always float32."""

from collections.abc import Callable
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


def top_k_top_p(largest_k: int | None, use_p: bool, trial: Trial) -> None:
    ops = trial.backend
    size = 4099
    logits = trial.random(8, size, scale=3).float()  # 16-bit values have many ties
    logits[6, 5:] = -torch.inf
    logits[7] *= 0.01
    counts = torch.tensor([1, 5, 50, 2000, size, size, 20, 900], dtype=torch.int32)
    k = counts.clamp(max=largest_k) if largest_k else None
    p = torch.tensor([0.5, 0.9, 1.0, 0.95, 0.0, 0.8, 0.99, 0.3]) if use_p else None
    device_k, device_p = (None if limit is None else limit.to(ops.device) for limit in (k, p))
    kept = ops.top_k_top_p(guarded(ops, logits), device_k, device_p).cpu()
    expected = trial.reference.top_k_top_p(logits, k, p)
    if p is not None:  # of the tokens that tie at the edge of the nucleus, one or more must stay
        edge = expected.nan_to_num(neginf=torch.inf).amin(1, keepdim=True)
        require((kept == edge).any(1).all(), "the nucleus lacks its last token")
        kept = kept.where(logits != edge, edge)
    assert_equal(kept, expected)


def distribution(trial: Trial) -> None:
    draws = 20_000
    ops = trial.backend
    logits = trial.random(37).float()
    logits[[0, 20, 36]] = -torch.inf
    uniform = 1 - torch.rand(draws, generator=trial.generator)
    uniform[:2] = torch.tensor([2.0**-24, 1.0])
    tokens = ops.sample(logits.repeat(draws, 1).to(ops.device), uniform.to(ops.device)).cpu()
    counts = tokens.bincount(minlength=37)
    expected = logits.softmax(0) * draws
    require(counts[expected == 0].sum() == 0, "a forbidden token was drawn")
    chi_square = ((counts - expected).square() / expected)[expected > 0].sum()
    # With 33 degrees of freedom, a right sampler exceeds 80 about once in 100,000 runs.
    require(chi_square < 80, f"draws do not follow the softmax: chi-square is {chi_square:.0f}")


def seeding(trial: Trial) -> None:
    ops = trial.backend
    logits = trial.random(1, 5000).float().repeat(6, 1).to(ops.device)
    draws = torch.tensor([0.3, 0.1, 0.9, 0.3, 0.5, 0.7]).to(ops.device)
    tokens = ops.sample(logits, draws).tolist()
    alone = ops.sample(logits[:1], draws[2:3]).tolist()
    require(tokens[0] == tokens[3] and tokens[2] == alone[0], "a draw did not repeat its token")
    require(len(set(tokens)) == 5, "different draws gave one token")


CHECKS: dict[str, Callable[[Trial], None]] = {
    "argmax": argmax,
    "top-k": partial(top_k_top_p, 1024, False),
    "top-k-large": partial(top_k_top_p, 4099, False),
    "top-p": partial(top_k_top_p, None, True),
    "top-k-top-p": partial(top_k_top_p, 1024, True),
    "top-k-large-top-p": partial(top_k_top_p, 4099, True),
    "sample": distribution,
    "sample-repeats": seeding,
}
