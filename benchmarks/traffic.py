"""Bytes that a rank sends in a pass, as the simulator counts them, beside the least it could.

    uv run python -m benchmarks.traffic

The least is what the method's own plan needs with no padding and nothing but activations: rings for
all-reduce, all-gather and reduce-scatter, and for the other two methods one row out and one back
for each choice of an expert on another rank. The routing for that comes from transformers.
"""

import os
import tempfile
from contextlib import ExitStack
from typing import Any

from benchmarks import ranks

HIDDEN, LAYERS, EXPERTS, RANKS = 1024, 2, 16, 4
ROW = 2 * HIDDEN  # bytes, in bfloat16
RING = (RANKS - 1) / RANKS


class PassProbe(ranks.Probe):
    """Counts each pass of the model apart, since DP ranks take idle steps after a real one."""

    def start_probe(self: Any) -> None:
        from vllm_cann import simulator
        from vllm_cann.hardware import CHIPS

        super().start_probe()
        self.more_facts, one_pass, counts = {"bytes_by_pass": []}, ExitStack(), []

        def start(*_: object) -> None:
            counts.append(one_pass.enter_context(simulator.install(CHIPS["a3"]).counting()))

        def finish(*_: object) -> None:
            one_pass.close()
            self.more_facts["bytes_by_pass"].append(counts.pop().bytes_sent.total())

        self.get_model().register_forward_pre_hook(start)
        self.get_model().register_forward_hook(finish)


def sent(model: str, prompts: list[list[int]], keys: dict[str, Any], **layout: Any) -> float:
    """By the mean rank, in the one step that reads the prompts."""
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1)
    has_dp = "data_parallel_size" in layout
    wave = [ranks.Ask(prompt, params, at * has_dp) for at, prompt in enumerate(prompts)]
    longest = max(map(len, prompts))
    sizes = {"max_model_len": longest + 1, "max_num_batched_tokens": longest, "max_num_seqs": 64}
    options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**26, "additional_config": keys}
    options["worker_extension_cls"] = "benchmarks.traffic.PassProbe"
    run = ranks.run(model, [wave], use_tqdm_on_load=False, **sizes, **options, **layout)
    return sum(max(rank["bytes_by_pass"]) for rank in run.ranks) / len(run.ranks)


def remote_choices(model: str, prompts: list[list[int]], senders: list[list[int]]) -> float:
    """Of the mean rank, over all layers. `senders` has the rank that routes each token."""
    import torch
    from transformers import AutoModelForCausalLM

    judge, count = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), 0
    for prompt, sender in zip(prompts, senders, strict=True):
        for logits in judge(torch.tensor([prompt]), output_router_logits=True).router_logits:
            holders = logits.topk(judge.config.num_experts_per_tok).indices * RANKS // EXPERTS
            count += int((holders != torch.tensor(sender)[:, None]).sum())
    return count / RANKS


def report(name: str, actual: float, least: float) -> None:
    print(f"{name:<52}{actual:>12,.0f}{least:>12,.0f}{actual / least:>7.2f}", flush=True)


def main(folder: str) -> None:
    from transformers import AutoModelForCausalLM, set_seed

    from tests.engines import TINY, random_prompts, tiny_config
    from tests.families.moe_models import MOE

    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_key_value_heads": RANKS}
    set_seed(0)
    moe, dense = f"{folder}/moe", f"{folder}/dense"
    for path, (kind, config) in (moe, MOE["Qwen3-MoE"]), (dense, TINY["qwen3"]):
        config = tiny_config(kind, config | sizes | {"max_position_embeddings": 2048})
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(path)
    print(f"{'simulated A3, 4 ranks, 2 layers':<52}{'bytes sent':>12}{'least':>12}{'ratio':>7}")

    ep, tokens = {"enable_expert_parallel": True}, 64
    prompts = random_prompts([tokens] * RANKS)
    remote = remote_choices(moe, prompts, [[rank] * tokens for rank in range(RANKS)])
    leasts = {"all_gather": 2 * LAYERS * (RANKS - 1) * tokens, "all_to_all": 2 * remote}
    for method, rows in (leasts | {"mc2": 2 * remote}).items():
        actual = sent(moe, prompts, {"moe_comm_method": method}, data_parallel_size=RANKS, **ep)
        report(f"DP 4, EP, 64 tokens a rank: {method}", actual, rows * ROW)

    tokens, tp = 1024, {"tensor_parallel_size": RANKS}
    prompts, one_way = random_prompts([tokens]), RING * tokens * ROW
    for name, keys, quantization, ways in (
        ("all-reduce", {}, None, 2 + 4 * LAYERS),
        ("FlashComm1", {"enable_flashcomm1": True}, None, 2 + 4 * LAYERS),
        # All but the last norm's result travel in 8 bits.
        ("FlashComm1, W8A8", {"enable_flashcomm1": True}, "w8a8", 2.5 + 3 * LAYERS),
    ):
        actual = sent(dense, prompts, keys, quantization=quantization, **tp)
        report(f"TP 4, dense, 1,024 tokens: {name}", actual, ways * one_way)

    remote = remote_choices(moe, prompts, [[at * RANKS // tokens for at in range(tokens)]])
    for name, keys, ways in ("alone", {}, 3), ("with FlashComm1", {"enable_flashcomm1": True}, 2):
        actual = sent(moe, prompts, keys | {"moe_comm_method": "all_to_all"}, **tp, **ep)
        least = (2 + ways * LAYERS) * one_way + 2 * remote * ROW
        report(f"TP 4, EP, 1,024 tokens: all_to_all {name}", actual, least)


if __name__ == "__main__":
    os.environ.update(VLLM_CANN_DEVICE="sim-a3", VLLM_LOGGING_LEVEL="ERROR", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
