"""The time that the identity of a checkpoint's weights takes, against that of loading them."""

import argparse
import os
import statistics
import time

from benchmarks.race import MODEL
from benchmarks.servers import LOCAL_ONLY

ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    os.environ.update(LOCAL_ONLY, VLLM_CANN_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    from vllm_cann.model_loader.weights_identity import CheckpointDigest

    llm = LLM(model, skip_tokenizer_init=True, enforce_eager=True, max_model_len=256)
    (weights,) = llm.apply_model(lambda module: module)
    gigabytes = sum(weight.nbytes for weight in weights.parameters()) / 1e9
    hashing, ratios = [], []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        llm.collective_rpc("reload_weights")
        loaded = time.perf_counter()
        CheckpointDigest(llm.llm_engine.vllm_config, "auto").compute(weights, groups=[])
        hashing.append(time.perf_counter() - loaded)
        ratios.append(hashing[-1] / (loaded - start))
    print(f"The identity of {gigabytes:.2f} GB takes {statistics.median(hashing):.2f} s,", end=" ")
    print(f"which is {statistics.median(ratios):.2f} of the time of a reload")


if __name__ == "__main__":
    main()
