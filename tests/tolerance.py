"""How far an engine may be from its judge: as far as the judge itself is, in the engine's dtype."""

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

NEAR_TIE_MARGIN = 4  # see `router_margins`
# The share of values that a change of experts may move, and two tokens' worth for short tests.
MOVED_SHARE, MOVED_VALUES = 0.2, 12
MOVED_BY_ATTENTION = 1.0  # in nats: the most that it may move the values of other tokens


class WideProducts(TorchFunctionMode):
    """Large 16-bit products, summed in float32 and rounded once. torch does the same, but tens of
    times slower on a processor without instructions for the type."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (functional.linear, torch.matmul, torch.Tensor.matmul) and not options:
            first, second = arguments[:2]
            if first.itemsize == 2 and second.numel() >= 2**16 and first.numel() >= 2**13:
                return function(*(x if x is None else x.float() for x in arguments)).to(first.dtype)
        return function(*arguments, **options or {})


class RouterScores(TorchFunctionMode):
    """Records the scores from which a reference's routers choose experts or groups of experts.

    The indexer of sparse attention is such a router, whose experts are the earlier tokens.
    """

    def __init__(self):
        self.choices = []  # the scores, with a row for each token, and how many are chosen

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function in (torch.topk, torch.Tensor.topk):
            scores, count = arguments[0], result.indices.shape[-1]
            # DeepSeek-V3 scores a group by the sum of its best two, which no tie can change.
            is_group_score = scores.dim() == 3 and count == 2
            if scores.dim() == 3 and scores.shape == (1, *scores.shape[-1:] * 2):
                self.choices.append((_causal(scores[0].float()), count))
            elif count < scores.shape[-1] and not is_group_score:
                self.choices.append((scores.float().clone(), count))
        return result


def _causal(scores):
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)


def _joined(choices, count):
    """One router's scores for all sequences. A token with no more than `count` has no tie."""
    width = max(count + 1, *(scores.shape[-1] for scores, _ in choices))
    rows = [functional.pad(x, (0, width - x.shape[-1]), value=-torch.inf) for x, _ in choices]
    scores = torch.cat(rows)
    has_no_choice = scores.isfinite().sum(-1) < count
    scores[has_no_choice] = torch.where(torch.arange(width) < count, 0, -torch.inf)
    return scores


def router_margins(exact, rounded):
    """For each token, its narrowest lead of a chosen expert over one that is not chosen.

    Both arguments have a `RouterScores` for each sequence. The unit is the standard deviation by
    which rounding moves that router's leads. A model without routers gives None.
    """
    margins = []
    for router in range(len(exact[0].choices)):
        count = max(run.choices[router][1] for run in exact)
        scores, rounded_scores = (
            _joined([run.choices[router] for run in runs], count) for runs in (exact, rounded)
        )
        rivals = scores.topk(count + 1).indices[..., -2:]
        lead, rounded_lead = (-x.gather(-1, rivals).diff() for x in (scores, rounded_scores))
        deviation = (lead - rounded_lead).abs().nanmedian() / 0.6745  # of a normal distribution
        margins.append((lead / deviation).nan_to_num(0).flatten(1).amin(1))
    return torch.stack(margins).amin(0) if margins else None


class Errors(tuple):
    """The engine's errors and the rounded reference's, one for each log-probability.

    `margins` has the router margin of the token that gave each, and is infinite without routers.
    `all_margins` has that of every token, since a prompt's tokens move the later ones too.
    """

    def __new__(cls, engine, reference, margins, all_margins):
        errors = super().__new__(cls, (engine, reference))
        errors.margins = margins
        errors.all_margins = all_margins
        return errors


def assert_within_rounding(measure, mean_floor=2e-5, max_floor=3e-4):
    """`measure()` gives `Errors`. The engine's may be little more than the reference's."""
    errors = measure()
    engine, reference = errors
    if (errors.all_margins < NEAR_TIE_MARGIN).any():
        _assert_within_rounding_but_for_ties(errors, mean_floor, max_floor)
    else:
        _assert_at_most("mean error", engine.mean(), 1.25 * reference.mean() + mean_floor)
        _assert_at_most("largest error", engine.max(), 2 * reference.max() + max_floor)


def _assert_within_rounding_but_for_ties(errors, median_floor, max_floor):
    """At a router's near-tie, rounding may choose another expert. That moves the token's values far
    more than rounding does, and the values of tokens that attend to it somewhat more."""
    engine, reference = errors
    margins = errors.margins
    # With many routers, most tokens have a near-tie. The half with the widest margins then counts.
    is_clear = margins >= margins.median().clamp(max=NEAR_TIE_MARGIN)
    is_moved = engine > 2 * reference[is_clear].max() + max_floor
    _assert_at_most("median error", engine.median(), 1.5 * reference.median() + median_floor)
    _assert_at_most("moved values", is_moved.sum(), MOVED_SHARE * len(engine) + MOVED_VALUES)
    without_tie = engine * (is_moved & (margins >= NEAR_TIE_MARGIN))
    _assert_at_most("largest error without a near-tie", without_tie.max(), MOVED_BY_ATTENTION)


def _assert_at_most(name, value, limit):
    assert value <= limit, f"{name}: {value:.3g} is over the limit of {limit:.3g}"
