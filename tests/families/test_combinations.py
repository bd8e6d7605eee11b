"""Speculation and scheduling beside every other feature, two at a time."""

from itertools import combinations, product

import pytest

from benchmarks.ranks import Ask
from tests.engines import greedy, random_prompts
from tests.families.cases import runs
from tests.families.drafters import METHODS
from tests.families.layouts import serve
from tests.families.lora_adapters import base_model, make_adapter
from tests.families.pairwise import pairs_of, pairwise
from tests.families.speculating import (
    COUNTING,
    NEAR_TIE,
    W8A8_NEAR_TIE,
    assert_greedy,
    first_draft_rate,
    plain,
)

SWITCHES = "graphs", "async", "prefill-first", "chunks", "prefix", "tp2", "dp2 ep", "w8a8", "lora"
FACTORS = {"device": ("cpu", "a2", "310p"), "drafter": (*METHODS, "none")}
FACTORS |= dict.fromkeys(SWITCHES, (False, True))
IMPOSSIBLE = (("device", "310p"), ("drafter", "mtp"))  # it has no MLA
ROWS = pairwise(
    FACTORS,
    lambda row: not {*IMPOSSIBLE} <= row.items(),
    lambda row: (row["tp2"] + row["dp2 ep"]) * (1 + (row["device"] != "cpu")),
)


def test_every_two_values_meet():
    values = [[(name, value) for value in values] for name, values in FACTORS.items()]
    wanted = {pair for two in combinations(values, 2) for pair in product(*two)}
    assert set().union(*map(pairs_of, ROWS)) == wanted - {IMPOSSIBLE}


def parameter(row):
    name = " ".join([row["device"], row["drafter"], *filter(row.get, SWITCHES)])
    return pytest.param(row, id=name, marks=runs(row["device"]))


@pytest.mark.parametrize("row", [*map(parameter, ROWS)])
def test_greedy_output_is_that_of_plain_decoding(drafted, tmp_path, row):
    has_drafter = row["drafter"] != "none"
    target, config = drafted(row["drafter"] if has_drafter else "eagle", row["dp2 ep"])
    common, adapter = {"quantization": "w8a8"} if row["w8a8"] else {}, None
    if row["lora"]:
        common |= {"enable_lora": True, "max_lora_rank": 8}
        adapter = make_adapter(tmp_path / "adapter", base_model(target), 8, ["o_proj"]).request
    options = common | {"async_scheduling": row["async"], "enable_prefix_caching": row["prefix"]}
    options |= {"enable_chunked_prefill": row["chunks"]}
    options["max_num_batched_tokens"] = 100 if row["chunks"] else 300
    options |= {"speculative_config": config, **COUNTING} if has_drafter else {}
    keys = {"ascend_scheduler_config": {"enabled": row["prefill-first"]}}
    layout = " ".join([n for n in ("tp2", "dp2 ep") if row[n]] + ["eager"] * (not row["graphs"]))

    # First any other DP rank idles. Then the batches are unequal, and requests end at any time.
    first, *others = random_prompts([140, 1, 23, 9])
    asks = [
        Ask(first[:135] + others[2], greedy(14), 0),
        Ask(others[0], greedy(9), int(row["dp2 ep"])),
        Ask(others[1], greedy(12), 0, adapter),
    ]
    run = serve(target, layout, keys, waves=[[Ask(first, greedy(8), 0)], asks], **options)

    assert [len(output.outputs[0].token_ids) for output in run.outputs] == [8, 14, 9, 12]
    assert run.outputs[1].num_cached_tokens == 128 * row["prefix"]
    assert any(mode == "FULL" for mode, _, _ in run.ranks[0]["steps"]) == row["graphs"]
    if has_drafter:  # answers this short repeat little
        assert first_draft_rate(run.outputs[:3]) > (0 if row["drafter"] == "ngram" else 0.3)
    # Each TP rank rounds its own share of the activations to 8 bits.
    near_tie = W8A8_NEAR_TIE if row["w8a8"] else NEAR_TIE
    with plain(target, **common) as judge:
        assert_greedy(judge, run.outputs, [None, None, None, adapter], near_tie)
