"""What this machine could do at best, counting a model's linear layers only."""

import json
import math
import os
import subprocess
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

from safetensors import safe_open


@dataclass(frozen=True)
class Weights:
    """What one token reads. Of a layer's experts, only those that it chooses count."""

    layers: int
    layer_bits: float
    head: int  # tied to the embedding, and applied only to tokens that are sampled from
    head_bits: float
    kv_bytes: int  # for each token of its context

    @classmethod
    def count(cls, folder: Path, layer_bits: float, head_bits: float) -> "Weights":
        config = json.loads((folder / "config.json").read_text())
        chosen = config.get("num_experts_per_tok", 1) / config.get("num_local_experts", 1)
        share = {1: 0, 2: 1, 3: chosen}  # by a tensor's dimensions
        shapes = {}
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        sizes = {name: int(math.prod(shape) * share[len(shape)]) for name, shape in shapes.items()}
        head = sizes.pop("model.embed_tokens.weight")
        kv_values = sum(s[0] for name, s in shapes.items() if "k_proj" in name or "v_proj" in name)
        return cls(sum(sizes.values()), layer_bits, head, head_bits, 2 * kv_values)


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    operations_per_second: float  # on 16-bit weights, by the fastest vector instruction
    integer_operations_per_second: float  # likewise on 8 bits
    has_bfloat16: bool

    @classmethod
    def measure(cls, threads: int) -> "Machine":
        with tempfile.TemporaryDirectory() as folder:
            program, source = Path(folder, "limits"), Path(__file__).with_suffix(".cpp")
            compile_command = ["c++", "-O2", "-march=native", "-fopenmp", source, "-o", program]
            subprocess.run(compile_command, check=True, timeout=120)
            environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
            rates = json.loads(subprocess.check_output([program], env=environment, timeout=120))
        fastest = max(rates["float32"], rates.get("bfloat16", 0))
        return cls(rates["bytes"], fastest, rates["int8"], "bfloat16" in rates)

    def best_of(self, other: "Machine") -> "Machine":
        """Neighbours slow a shared machine for minutes at a time, so one reading may be low."""
        return Machine(*map(max, astuple(self), astuple(other)))

    def pass_seconds(self, weights: int, bits: float, tokens: int) -> float:
        """Every weight is read once, and multiplied and added once for each token."""
        rate = self.operations_per_second if bits > 8 else self.integer_operations_per_second
        return weights * max(bits / 8 / self.bytes_per_second, 2 * tokens / rate)

    def __str__(self) -> str:
        bandwidth, rate = self.bytes_per_second / 1e9, self.operations_per_second / 1e9
        integers = self.integer_operations_per_second / 1e9
        return f"{bandwidth:.1f} GB/s, {rate:.0f} Gop/s on floats and {integers:.0f} on 8 bits"
