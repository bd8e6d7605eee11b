"""Engines that speculate, and plain decoding as their judge."""

from contextlib import contextmanager
from itertools import zip_longest
from math import ceil

from tests.engines import ON_CPU, engine, greedy, runner_of
from tests.families.cases import DTYPE
from tests.families.drafting import accepted_at, reference_of, verdicts
from tests.families.lora_adapters import generate_with

SMALL = {"dtype": DTYPE, "kv_cache_memory_bytes": 2**25, "max_num_seqs": 4}
COUNTING = {"per_request_spec_decode_metrics": "detailed", "disable_log_stats": False}
# How far below the likeliest token's log-probability rounding may put the one that is chosen.
# Against float32 transformers, plain decoding of these targets errs in the lead of the likeliest
# token by up to 0.07 in bfloat16, and by up to 0.2 with W8A8. float16 has three more bits.
NEAR_TIE = {"float32": 1e-3, "float16": 0.025, "bfloat16": 0.1}[DTYPE]
W8A8_NEAR_TIE = 0.2


def speculating(target, config, **options):
    return engine(target, speculative_config=config, **SMALL | COUNTING | options)


def plain(target, **options):
    return engine(target, **SMALL | {"enforce_eager": True} | options)


@contextmanager
def recorded_drafts(llm):
    """A list that gets each text that is drafted for, with its draft tokens."""
    state, proposals = runner_of(llm).state, []
    spec_state = state.spec_decode.spec_state
    store = spec_state.store_drafts

    def record(rows, drafts):
        table, progress = state.req_states.token_ids.cpu(), spec_state.progress.tolist()
        for row, tokens in zip(rows.tolist(), drafts.tolist(), strict=True):
            text = table[row, : progress[row] + 1].tolist()
            proposals.append((text, [token for token in tokens if token >= 0]))
        store(rows, drafts)

    spec_state.store_drafts = record
    yield proposals
    del spec_state.store_drafts
    assert proposals


def accepted(output):
    """For each verification that had drafts, how many stood."""
    if (metrics := output.outputs[0].spec_decode_metrics) is None:
        return []
    steps = zip(metrics.per_step_accepted, metrics.per_step_drafted, strict=True)
    return [count for count, drafted in steps if drafted]


def first_draft_rate(outputs):
    counts = [count for output in outputs for count in accepted(output)]
    return sum(map(bool, counts)) / len(counts)


def assert_drafts_as_the_reference(target, config, outputs, drafter=None):
    """Each step accepts as many drafts as the reference would from the same position. The last
    step is left out, since the answer's end cuts it short. In 16 bits a near-tie may change a
    model's draft, so a quarter of the steps may differ."""
    drafter, count = drafter or reference_of(target, config), config["num_speculative_tokens"]
    is_exact = ON_CPU or config["method"] == "ngram"
    ours, theirs = [], []
    for output in outputs:
        prompt, answer = output.prompt_token_ids, [*output.outputs[0].token_ids]
        if is_exact:
            wanted = verdicts(drafter, prompt, answer, count)[:-1]
        else:
            wanted, done = [], 1
            for step in accepted(output):
                if done + step + 1 >= len(answer):
                    break
                wanted.append(accepted_at(drafter, prompt, answer, count, done))
                done += step + 1
        ours += accepted(output)[: len(wanted)]
        theirs += wanted
    differing = sum(a != b for a, b in zip_longest(ours, theirs))
    assert differing <= (0 if is_exact else len(ours) / 4), f"steps differ: {ours}, {theirs}"
    assert any(theirs)


def assert_proposes(reference, proposals, near_tie=NEAR_TIE):
    """Each of the recorded draft tokens is the one that the reference finds likeliest."""
    for tokens, drafts in proposals:
        assert max(reference.gaps(tokens, drafts)) <= near_tie, "a draft is not the reference's"


def assert_greedy(judge, outputs, adapters=None, near_tie=NEAR_TIE):
    """Each token is the one that a plain engine finds likeliest after those before it."""
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    adapters = adapters or [None] * len(texts)
    scored, gaps = generate_with(judge, texts, adapters, greedy(1, prompt_logprobs=1)), []
    for output, text, scores in zip(outputs, texts, scored, strict=True):
        answer = [*zip(text, scores.prompt_logprobs, strict=True)][len(output.prompt_token_ids) :]
        gaps += (max(p.logprob for p in row.values()) - row[token].logprob for token, row in answer)
    assert max(gaps) <= near_tie, "a token is not the likeliest"
    assert sum(gap > 0 for gap in gaps) <= ceil(0.05 * len(gaps))
