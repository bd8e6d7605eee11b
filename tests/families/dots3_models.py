"""A tiny Dots3-Note in the published layout, with the real head sizes, and its judges.

vLLM registers its own class for the model type, so transformers is given its config directly.
"""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import Dots3NoteForCausalLM, Dots3NoteTextConfig

from tests.engines import VOCABULARY
from tests.families.drafting import OnStates
from tests.families.moe_models import save_mixture
from tests.families.sparse_models import TOPK

WINDOW = 33
LAYERS = 3  # two full layers, and one with a window
# Whatever is missing here has transformers' default, for the plugin too.
KEYS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
KEYS |= {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": LAYERS}
KEYS |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 96}
KEYS |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_q_lora_rank": 64}
KEYS |= {"moe_intermediate_size": 64, "n_routed_experts": 8, "num_experts_per_tok": 2}
KEYS |= {"index_topk": TOPK, "index_n_heads": 32, "sliding_window_size": WINDOW}
KEYS |= {"max_position_embeddings": 512}
_MTP = f"model.layers.{LAYERS}."
_TOWERS = "vision_encoder.adapter.weight", "audio_encoder.audio_adapter.proj.0.weight"


def write_config(folder, **changes):
    names = {"architectures": ["Dots3NoteForCausalLM"], "model_type": "dots3_note"}
    Path(folder, "config.json").write_text(json.dumps(names | KEYS | changes))
    return str(folder)


def _config(**changes):
    """With the MTP layer as one more layer, which has a window and no experts."""
    keys = KEYS | {"shared_experts_intermediate_size": KEYS["moe_intermediate_size"]}
    keys |= {"num_hidden_layers": LAYERS + 1, "moe_layer_freq": [0, 1, 1, 0]}
    return Dots3NoteTextConfig(**keys | changes)


def _deviation(weight):
    """The up-projections make up for the scales of the low-rank norms."""
    is_up = weight.shape[-1] in (512, 1024) and len(weight) > KEYS["hidden_size"]
    return 1.3 * (KEYS["hidden_size"] if is_up else weight.shape[-1]) ** -0.5


def save_dots3(folder, seed=0, has_four_answers=False):
    """With four answers to choose from, the random MTP layer often guesses right."""
    save_mixture(_config(), folder, seed, _deviation)
    tensors = load_file(file := Path(folder, "model.safetensors"))
    size = KEYS["hidden_size"]
    more = {f"{_MTP}{name}": 1 + 0.2 * torch.randn(size) for name in ("enorm", "hnorm")}
    more[f"{_MTP}shared_head.norm"] = 1 + 0.2 * torch.randn(size)
    more[f"{_MTP}eh_proj"] = torch.randn(size, 2 * size) * (2 * size) ** -0.5
    more["model.mtp.embed_tokens"] = torch.randn(VOCABULARY, size)
    tensors |= {f"{name}.weight": weight.bfloat16() for name, weight in more.items()}
    tensors |= {name: torch.ones(4, 4) for name in _TOWERS}
    if has_four_answers:
        head = tensors["lm_head.weight"]
        rows = torch.cat([head[:2], -head[:2]])
        head.zero_()[10:14] = rows
    save_file(tensors, file, {"format": "pt"})
    return write_config(folder)


@cache
def _transformers(folder, dtype, **changes):
    """The model, and its MTP layer's decoder layer."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": dtype}
    model = Dots3NoteForCausalLM.from_pretrained(folder, config=_config(**changes), **options)
    return model, model.model.layers.pop(LAYERS)


@torch.no_grad()
def true_logits(folder, tokens, dtype=torch.float32, **changes):
    model, _ = _transformers(folder, dtype, **changes)
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float()


class Mtp(OnStates):
    def __init__(self, folder):
        self.target, self.layer = _transformers(folder, torch.float32)
        tensors = load_file(Path(folder, "model.safetensors"))
        self.weights = {name.removeprefix(_MTP): x.float() for name, x in tensors.items()}

    def step(self, tokens, states):
        embedded = self.weights["model.mtp.embed_tokens.weight"][tokens]
        embedded[0] = 0  # as vLLM defines it
        x = torch.cat([self.norm(embedded, "enorm"), self.norm(states, "hnorm")], 1)
        x = (x @ self.weights["eh_proj.weight"].T)[None]
        positions = torch.arange(len(tokens))
        distances = positions[:, None] - positions
        mask = torch.where((distances >= 0) & (distances < WINDOW), 0, -torch.inf)[None, None]
        angles = self.target.model.rotary_emb(x, positions[None], "sliding_attention")
        state = self.layer(x, attention_mask=mask, position_embeddings=angles)[0, -1]
        state = self.norm(state, "shared_head.norm")
        return self.target.lm_head(state), state
