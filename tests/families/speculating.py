"""Engines that speculate, and plain decoding as their judge."""

from tests.engines import ON_CPU, engine, greedy
from tests.families.adapters import generate_with
from tests.families.cases import DTYPE
from tests.families.drafting import reference_of, verdicts

SMALL = {"dtype": DTYPE, "kv_cache_memory_bytes": 2**25, "max_num_seqs": 4}
COUNTING = {"per_request_spec_decode_metrics": "detailed", "disable_log_stats": False}
# How far below the likeliest token's log-probability rounding may put the one that is chosen.
NEAR_TIE = 1e-3 if ON_CPU else 0.25


def speculating(target, config, **options):
    return engine(target, speculative_config=config, **SMALL | COUNTING | options)


def plain(target, **options):
    return engine(target, **SMALL | {"enforce_eager": True} | options)


def accepted(output):
    """For each verification that had drafts, how many stood."""
    if (metrics := output.outputs[0].spec_decode_metrics) is None:
        return []
    steps = zip(metrics.per_step_accepted, metrics.per_step_drafted, strict=True)
    return [count for count, drafted in steps if drafted]


def first_draft_rate(outputs):
    counts = [count for output in outputs for count in accepted(output)]
    return sum(map(bool, counts)) / len(counts)


def assert_drafts_as_the_reference(target, config, outputs):
    """In float32 step for step, but for the last, which the answer's end cuts short. In 16 bits a
    near-tie changes one draft, and with it where all later steps begin."""
    drafter, count = reference_of(target, config), config["num_speculative_tokens"]
    ours, theirs = [], []
    for output in outputs:
        answer = [*output.outputs[0].token_ids]
        wanted = verdicts(drafter, output.prompt_token_ids, answer, count)[:-1]
        ours += accepted(output)[: len(wanted)]
        theirs += wanted
    assert any(theirs)
    is_near = sum(ours) / len(ours) > 0.75 * sum(theirs) / len(theirs)
    assert ours == theirs if ON_CPU else is_near, (ours, theirs)


def assert_greedy(judge, outputs, adapters=None, near_tie=NEAR_TIE):
    """Each token is the one that a plain engine finds likeliest after those before it."""
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    adapters = adapters or [None] * len(texts)
    scored, gaps = generate_with(judge, texts, adapters, greedy(1, prompt_logprobs=1)), []
    for output, text, scores in zip(outputs, texts, scored, strict=True):
        answer = [*zip(text, scores.prompt_logprobs, strict=True)][len(output.prompt_token_ids) :]
        gaps += (max(p.logprob for p in row.values()) - row[token].logprob for token, row in answer)
    assert max(gaps) <= near_tie
    assert sum(gap > 0 for gap in gaps) <= 0.1 * len(gaps)
