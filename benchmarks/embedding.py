"""all-MiniLM-L6-v2 against sentence-transformers, from text to vectors, on the same cores.

The texts are Python's help topics, and the median of seven rounds counts. Ours runs in float16.
The peer runs in float32, and in bfloat16 where oneDNN can, and the ratio is to the faster.
"""

import argparse
import os
import re
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np
import torch

from benchmarks.servers import LOCAL_ONLY

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Embed = Callable[[list[str]], np.ndarray]


def workloads() -> dict[str, list[list[str]]]:
    """Each is a list of calls, on Python's help topics. No text comes twice in one."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    sentences = [*dict.fromkeys(re.findall(r"[A-Z][a-z][\w ,'()-]{30,160}\.", text))]
    passages = [" ".join(sentences[at : at + 8]) for at in range(0, 64 * 8, 8)]
    return {
        "one sentence a call": [[sentence] for sentence in sentences[:100]],
        "512 sentences": [sentences[:512]],
        "64 passages": [passages],
    }


def ours(dtype: str) -> Embed:
    from vllm import LLM

    llm, cut = LLM(MODEL, dtype=dtype), {"truncate_prompt_tokens": -1}  # as the peer cuts

    def embed(texts: list[str]) -> np.ndarray:
        outputs = llm.encode(texts, pooling_task="embed", tokenization_kwargs=cut, use_tqdm=False)
        return torch.stack([output.outputs.data for output in outputs]).numpy()

    return embed


def peer(dtype: torch.dtype) -> Embed:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": dtype}).encode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="auto", help="ours")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ.update(LOCAL_ONLY, VLLM_LOGGING_LEVEL="WARNING")
    engines = {"ours": ours(options.dtype), "peer float32": peer(torch.float32)}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        engines["peer bfloat16"] = peer(torch.bfloat16)
    torch.set_num_threads(len(os.sched_getaffinity(0)))

    print("Texts a second, and ours over the faster peer")
    for workload, calls in workloads().items():
        rates: dict[str, list[float]] = {name: [] for name in engines}
        vectors = {name: embed(calls[0]) for name, embed in engines.items()}  # and a warm-up
        for _ in range(options.rounds):
            for name, embed in engines.items():
                time.sleep(0.3)  # until the other's threads stop spinning
                start = time.perf_counter()
                count = sum(len(embed(texts)) for texts in calls)
                rates[name].append(count / (time.perf_counter() - start))
        ratios = [own / max(others) for own, *others in zip(*rates.values(), strict=True)]
        print(
            f"{workload:20}",
            *(f"{name} {statistics.median(rates[name]):.0f}" for name in engines),
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"least cosine {(vectors['ours'] * vectors['peer float32']).sum(1).min():.5f}",
            sep="   ",
        )


if __name__ == "__main__":
    main()
