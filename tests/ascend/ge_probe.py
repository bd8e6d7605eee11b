"""Serves a model through the real torchair, above `graph_engine.cpp`, and reports what GE saw.

It is a program, as a process cannot unload the stand-in. Its files go in the working folder.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.engines import engine, generate, greedy, random_prompts
from vllm_cann import LaunchError
from vllm_cann.config import ascend

GE_BFLOAT16 = 27


def load_graph_engine():
    """Every symbol that torchair's libraries lack, and that we do not define, returns 0."""
    core = Path(sys.modules["torch_npu"].__file__).parent / "dynamo/torchair/core"
    wanted = subprocess.check_output(["nm", "-Du", "-j", *core.glob("*.so")], text=True).split()
    lacking = {name for name in wanted if re.match(r"_ZNK?2ge|acl|Hccl|\w+_s$", name)}
    lacking = {name for name in lacking if not hasattr(ctypes.CDLL(None), name)}
    stubs = (f'extern "C" [[gnu::weak]] long {name}() {{ return 0; }}\n' for name in lacking)
    Path("stubs.cpp").write_text("".join(stubs))
    Path("empty.cpp").touch()
    sources = {
        "libascend_protobuf.so": ["empty.cpp"],
        "libfmk_parser.so": ["stubs.cpp", Path(__file__).with_name("graph_engine.cpp")],
    }
    for name, files in sources.items():
        flags = "-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name
        subprocess.check_call(["g++", *flags, *files])
        library = ctypes.CDLL(f"./{name}", ctypes.RTLD_GLOBAL)
    for name, value in ("rows", 2), ("columns", 128), ("type", GE_BFLOAT16):
        ctypes.c_long.in_dll(library, f"output_{name}").value = value
    return library


def serve(library, model, blocks=9, **options):
    from torch._dynamo.utils import counters

    compiled, run = (ctypes.c_long.in_dll(library, f"graphs_{n}") for n in ("compiled", "run"))
    compiled.value = run.value = counters["stats"]["unique_graphs"] = 0
    group = {"enabled": True, "mode": "max-autotune", "graph_batch_sizes": [2]} | options
    config = {"torchair_graph_config": group, "weight_nz_mode": 2}
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 200, "num_gpu_blocks_override": blocks}
    try:
        with engine(model, additional_config=config, **sizes) as llm:
            for lengths in [126, 3], [9]:  # prefill and decode take turns
                generate(llm, random_prompts(lengths), greedy(5))
    except LaunchError as error:
        return {"error": str(error)}
    return {
        "conversions": counters["stats"]["unique_graphs"],
        "compiled": compiled.value,
        "run": run.value,
        "options": dict(
            line.split("=", 1) for line in Path("options.txt").read_text().splitlines()
        ),
        "nodes": nodes(),
    }


def nodes():
    from torchair._ge_concrete_graph.ge_ir_pb2 import ModelDef

    return {
        op.name: {
            "type": op.type,
            "inputs": {
                port.name: source.partition(":")[0]
                for port, source in zip(op.input_desc, op.input, strict=False)
            },
            "shape": list(op.output_desc[0].shape.dim) if op.output_desc else None,
            "format": op.output_desc[0].attr["format_for_int"].i if op.output_desc else None,
        }
        for op in ModelDef.FromString(Path("graph.pb").read_bytes()).graph[0].op
    }


if __name__ == "__main__":
    library = load_graph_engine()
    ascend._obstacle_to_ge = lambda settings: None
    launches = json.loads(sys.argv[1])
    reports = {name: serve(library, **launch) for name, launch in launches.items()}
    Path("report.json").write_text(json.dumps(reports))
    os._exit(0)  # the stand-in cannot be torn down
