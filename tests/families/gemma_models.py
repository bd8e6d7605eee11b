"""Tiny Gemma models, with the real head sizes and each variant's kinds of layers."""

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Gemma3Config,
    Gemma3ImageProcessor,
    Gemma3Processor,
    Gemma4AudioFeatureExtractor,
    Gemma4Config,
    Gemma4ImageProcessor,
    Gemma4Processor,
    Gemma4UnifiedAudioFeatureExtractor,
    Gemma4UnifiedConfig,
    Gemma4UnifiedImageProcessor,
    Gemma4UnifiedProcessor,
    Gemma4UnifiedVideoProcessor,
    Gemma4VideoProcessor,
    PreTrainedTokenizerFast,
)

from tests.engines import TINY, VOCABULARY, randomize, tiny_config

_WINDOW, _FULL = "sliding_attention", "full_attention"
_TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
_TEXT |= {"sliding_window": 24, "max_position_embeddings": 512, "final_logit_softcapping": 30.0}
_LARGE = _TEXT | {"layer_types": [_WINDOW, _WINDOW, _FULL], "hidden_size_per_layer_input": 0}
_LARGE |= {"num_key_value_heads": 4, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_LARGE |= {"use_bidirectional_attention": "vision"}
GEMMA4 = {
    # The last two layers read earlier caches. A token's full layer takes twice a window's bytes.
    "Gemma 4 E2B": _TEXT
    | {"layer_types": [_WINDOW, _WINDOW, _FULL, _WINDOW, _FULL], "num_kv_shared_layers": 2}
    | {"num_key_value_heads": 1, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32}
    | {"vocab_size_per_layer_input": VOCABULARY},
    # In these two it takes half.
    "Gemma 4 31B": _LARGE,
    "Gemma 4 26B-A4B": _LARGE
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
}


def _text_config(name, **changes):
    options = GEMMA4[name] | changes
    return tiny_config("gemma4_text", options | {"num_hidden_layers": len(options["layer_types"])})


@torch.no_grad()
def _save(auto_class, config, folder):
    """Attention has no scale of its own, so the norms of queries are small, as when trained."""
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, weight in model.state_dict().items():
        if weight.dim() > 1:
            weight.normal_(std=0.12)
        elif name.endswith(("_min", "_max")):  # the bounds of a clipped linear layer
            weight.fill_(2.5 if name.endswith("_max") else -2.5)
        else:
            weight.normal_(1, 0.2).mul_(0.12 if "q_norm" in name else 1)
    model.bfloat16().save_pretrained(folder)
    return str(folder)


def save_gemma4(name, folder, **changes):
    return _save(AutoModelForCausalLM, _text_config(name, **changes), folder)


def byte_tokenizer(**special):
    tokens = ["<pad>", "<bos>", "<eos>", *special.values()]
    tokens += sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<unused{at}>" for at in range(VOCABULARY - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    usual = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, extra_special_tokens=special, **usual
    )


def _gemma4_tokenizer():
    """With the ids of its special tokens, as a configuration names them."""
    special = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    special |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    special |= {"video_token": "<|video|>"}
    tokenizer = byte_tokenizer(**special)
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in special.items()}
    return tokenizer, ids


def save_gemma4_with_tower(name, folder):
    tokenizer, ids = _gemma4_tokenizer()
    pictures = Gemma4ImageProcessor(max_soft_tokens=70, patch_size=4)
    videos = Gemma4VideoProcessor(num_frames=2, patch_size=4)
    parts = Gemma4AudioFeatureExtractor(), pictures, tokenizer, videos
    Gemma4Processor(*parts, image_seq_length=70).save_pretrained(folder)

    is_small = name == "Gemma 4 E2B"
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "patch_size": 4}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 640}
    vision |= {"head_dim": 64 if is_small else 72, "default_output_length": 70}
    vision |= {"use_clipped_linears": is_small, "standardize": not is_small}
    audio = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    audio |= {"subsampling_conv_channels": [128, 8], "output_proj_dims": 64}
    towers = {"vision_config": vision, "audio_config": audio if is_small else None}
    config = Gemma4Config(text_config=_text_config(name), **towers, **ids)
    return _save(AutoModelForImageTextToText, config, folder)


def save_gemma4_unified(folder):
    """It has no towers: patches of pixels and frames of samples are projected to tokens."""
    tokenizer, ids = _gemma4_tokenizer()
    pictures = Gemma4UnifiedImageProcessor(max_soft_tokens=70, patch_size=4)
    videos = Gemma4UnifiedVideoProcessor(num_frames=2, patch_size=4)
    parts = Gemma4UnifiedAudioFeatureExtractor(), pictures, tokenizer, videos
    Gemma4UnifiedProcessor(*parts, image_seq_length=70, audio_seq_length=90).save_pretrained(folder)

    text = tiny_config("gemma4_unified_text", _LARGE | {"num_hidden_layers": 3})
    vision = {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "num_soft_tokens": 70}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    config = Gemma4UnifiedConfig(text_config=text, vision_config=vision, audio_config={}, **ids)
    return _save(AutoModelForImageTextToText, config, folder)


def save_gemma3_with_tower(folder):
    """An image has 16 tokens, which attend both ways in the window layer and in the full one."""
    special = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
    special |= {"eoi_token": "<end_of_image>"}
    newlines = {f"newlines_{count}_token": "\n" * count for count in range(1, 5)}  # vLLM needs them
    tokenizer = byte_tokenizer(**special, **newlines)
    pictures = Gemma3ImageProcessor(size={"height": 32, "width": 32})
    Gemma3Processor(pictures, tokenizer, image_seq_length=16).save_pretrained(folder)

    text = tiny_config("gemma3_text", TINY["gemma3"][1] | {"sliding_window": 12})
    vision = {"hidden_size": 144, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
    ids = {f"{key}_index": tokenizer.convert_tokens_to_ids(token) for key, token in special.items()}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=16, **ids)
    config.vision_config.vision_use_head = False
    torch.manual_seed(0)
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tensors = load_file(file := folder / "model.safetensors")
    tower = "vision_tower.", "vision_tower.vision_model."  # the second is as published
    save_file({name.replace(*tower): x for name, x in tensors.items()}, file, {"format": "pt"})
    return str(folder)
