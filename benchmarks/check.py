"""The time and memory of `vllm-cann check`, for DeepSeek-V3 on 64 simulated A3 devices."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from transformers import AutoConfig

LAUNCH = "-tp 4 -dp 16 --enable-expert-parallel --max-model-len 16384 --max-num-seqs 64"
LIMIT_SECONDS = 600


def save_deepseek(folder: str) -> None:
    """transformers' defaults are those of the 671B model, but for these."""
    rope = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
    AutoConfig.for_model(
        "deepseek_v3",
        architectures=["DeepseekV3ForCausalLM"],
        dtype="bfloat16",
        max_position_embeddings=163840,
        rope_parameters=rope | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    ).save_pretrained(folder)


def measure(command: list[str]) -> tuple[float, int]:
    """Seconds, and the peak of its processes' memory together."""
    started, peak, process = time.monotonic(), 0, psutil.Popen(command)
    while process.poll() is None:
        if time.monotonic() - started > LIMIT_SECONDS:
            process.kill()
        with suppress(psutil.Error):  # one of them has just ended
            family = process, *process.children(recursive=True)
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.25)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.monotonic() - started, peak


def main() -> None:
    check = [str(Path(sys.executable).with_name("vllm-cann")), "check"]
    with tempfile.TemporaryDirectory() as folder:
        save_deepseek(folder)
        peer = measure([sys.executable, "-c", "import vllm.entrypoints.cli.serve"])
        ours = measure([*check, "--soc", "a3", "--devices", "64", "--", folder, *LAUNCH.split()])
    for name, (seconds, size) in ("Importing vLLM's server", peer), ("The check", ours):
        print(f"{name}: {seconds:.1f} s and {size / 1e9:.2f} GB")
    print(f"Ratios: {ours[0] / peer[0]:.1f} and {ours[1] / peer[1]:.1f}")


if __name__ == "__main__":
    main()
