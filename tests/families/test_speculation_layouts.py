"""Speculation in the layouts and modes that the pairwise matrix leaves out."""

import pytest

from benchmarks.ranks import Ask
from tests.engines import greedy, random_prompts
from tests.families.cases import covers, runs
from tests.families.layouts import serve
from tests.families.speculating import (
    COUNTING,
    assert_drafts_as_the_reference,
    assert_greedy,
    plain,
)

FLASHCOMM, MC2 = {"enable_flashcomm1": True}, {"moe_comm_method": "mc2"}
COMPILED = {"torchair_graph_config": {"enabled": True, "graph_batch_sizes": [3]}}
DIVIDED_HEAD = {"lmhead_tensor_parallel_size": 2}
DIVIDED = DIVIDED_HEAD | {"oproj_tensor_parallel_size": 2}


def case(method, layout, keys, on, rare=""):
    return pytest.param(method, layout, keys, marks=runs(on, rare=rare), id=f"{method} {layout}")


def check(target, config, outputs):
    with_room = [output for output in outputs if len(output.prompt_token_ids) < 240]
    assert_drafts_as_the_reference(target, config, with_room)  # near the end, vLLM cuts drafts
    with plain(target, max_model_len=300) as judge:
        assert_greedy(judge, outputs)


@pytest.mark.parametrize(
    ("method", "layout", "keys"),
    [
        case("eagle3", "pp2", {}, "cpu"),
        case("mtp", "pp2 eager", {}, "a2", rare="a2"),
        case("ngram", "pp2", {}, "cpu"),
        case("dspark", "pp2", {}, "cpu", rare="cpu"),
        *(
            pytest.param(
                *(name.lower(), "tp2", {}),
                marks=covers(f"{name} drafter", "TP", rare=rare),
                id=name,
            )
            for name, rare in (("DFlash", "cpu a2 310p"), ("DSpark", "a2 310p"))
        ),
        case("dflash", "dp2 ep", {}, "cpu", rare="cpu"),
        case("dspark", "dp2 ep divided", DIVIDED_HEAD, "cpu a2", rare="cpu a2"),
        case("dflash", "compiled", COMPILED, "a2", rare="a2"),
        case("mtp", "tp2 ep flashcomm", FLASHCOMM, "cpu"),
        case("mtp", "dp2 ep divided", DIVIDED, "cpu"),
        case("mtp", "dp2 ep compiled mc2", COMPILED | MC2, "a3", rare="a3"),
    ],
)
def test_a_request_reaches_the_longest_length_while_other_ranks_idle(drafted, method, layout, keys):
    target, config = drafted(method, method != "mtp" and "ep" in layout)
    long, *others = random_prompts([243, 23, 9])
    pairs = zip(others, (30, 9), (0, int("dp2" in layout)), strict=True)
    waves = [[Ask(long, greedy(99), 0)], [Ask(p, greedy(n), rank) for p, n, rank in pairs]]
    run = serve(target, layout, keys, waves=waves, speculative_config=config, **COUNTING)
    last = run.outputs[0].outputs[0]
    assert (len(last.token_ids), last.finish_reason) == (256 - 243, "length")
    check(target, config, run.outputs)


@pytest.mark.parametrize(
    ("method", "layout", "keys"),
    [case("eagle3", "tp2 flashcomm", FLASHCOMM, "cpu"), case("mtp", "dp2 ep halves", {}, "cpu")],
)
def test_a_long_step_that_is_divided_gives_the_drafter_its_states(drafted, method, layout, keys):
    target, config = drafted(method)
    has_halves = "halves" in layout
    prompts = random_prompts([140] * 4 if has_halves else [230] * 5)
    waves = [[Ask(prompt, greedy(8), at % 2 * has_halves) for at, prompt in enumerate(prompts)]]
    variables = {"VLLM_ASCEND_ENABLE_DBO": str(int(has_halves))}
    options = {"max_num_seqs": 6, "max_num_batched_tokens": 1400, "speculative_config": config}
    run = serve(target, layout, keys, variables, waves, **options, **COUNTING)
    assert bool(run.ranks[0]["overlapped_steps"]) == has_halves
    check(target, config, run.outputs)
