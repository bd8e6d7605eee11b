"""Tiny PaddleOCR-VL, DeepSeek-OCR and Kimi K2.5, with their real head sizes."""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    CLIPVisionConfig,
    PaddleOCRVLImageProcessor,
    PaddleOCRVLProcessor,
    Qwen2Tokenizer,
)
from vllm.model_executor.models import deepencoder, deepencoder2, deepseek_ocr, deepseek_ocr2
from vllm.transformers_utils.processors.deepseek_ocr import DeepseekOCRProcessor

from tests.engines import randomize
from tests.families.mla_models import LATENT

PADDLE_PICTURE = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>"
_TEXT = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 260}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 2048}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 0}


def _tokenizer(*special, **named):
    """Its special tokens have the ids from 1."""
    names = ["<|endoftext|>", *special, *sorted(ByteLevel.alphabet())]
    vocabulary = {token: at for at, token in enumerate(names)}
    return Qwen2Tokenizer(vocabulary, [], extra_special_tokens=list(special), **named)


def _save(config, folder):
    torch.manual_seed(0)
    randomize(AutoModelForImageTextToText.from_config(config), 0.06).save_pretrained(folder)
    return str(folder)


def save_paddle_ocr(folder):
    special = "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"
    pictures = PaddleOCRVLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 168 * 168})
    tokenizer = _tokenizer(*special, image_token=special[1])
    PaddleOCRVLProcessor(pictures, tokenizer).save_pretrained(folder)

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [16, 24, 24]}
    vision = {"num_hidden_layers": 2, "hidden_size": 144, "num_attention_heads": 2}
    vision |= {"intermediate_size": 96, "image_size": 70}
    ids = {"vision_start_token_id": 1, "image_token_id": 2, "vision_end_token_id": 3}
    text = _TEXT | {"rope_parameters": rope}
    config = AutoConfig.for_model("paddleocr_vl", text_config=text, vision_config=vision, **ids)
    return _save(config, folder)


def save_kimi(folder):
    _tokenizer("<|media_pad|>").save_pretrained(folder)
    limits = {"in_patch_limit": 256, "in_patch_limit_each_frame": 64, "in_patch_limit_video": None}
    limits |= {"patch_limit_on_one_side": 512, "fixed_output_tokens": None}
    pictures = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    pictures |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor = json.dumps({"media_proc_cfg": pictures | limits})
    Path(folder, "preprocessor_config.json").write_text(processor)

    text = LATENT["DeepSeek-V3"][1] | {"model_type": "deepseek_v3", "vocab_size": 260}
    text |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    vision = {"num_hidden_layers": 2, "hidden_size": 144, "num_attention_heads": 2}
    vision |= {"intermediate_size": 96, "pos_emb_height": 5, "pos_emb_width": 5}
    others = {"image_token_id": 1, "projection_hidden_size": 144, "tie_word_embeddings": False}
    config = AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision, **others)
    _save(config, folder)

    # transformers saves other names than those of the published checkpoint.
    config.architectures = ["KimiK25ForConditionalGeneration"]
    config.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for saved, published in (
        ("model.blocks.", "model.layers."),
        ("model.mm_projector.", "mm_projector."),
        ("encoder.patch_embed.", "patch_embed."),
    ):
        tensors = {name.replace(saved, published): tensors[name] for name in tensors}
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


# DeepSeek-OCR

_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
_EXPERTS |= {"n_shared_experts": 2, "n_group": 1, "topk_group": 1, "topk_method": "greedy"}
_SAM = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1, "mlp_dim": 256}
_SAM |= {"global_attn_indexes": [1], "downsample_channels": [512, 128]}
_ENCODER = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 1}
_ENCODER |= {"num_attention_heads": 2}


def shrink_deepseek_towers(monkeypatch):
    """vLLM's classes have the sizes of their encoders written in."""
    sam = {"depth": 2, "embed_dim": 64, "num_heads": 1, "global_attn_indexes": (1,)}
    sam |= {"last_conv_output": 128}
    vit = deepencoder.ImageEncoderViT
    for module in deepencoder, deepseek_ocr2:
        monkeypatch.setattr(module, "ImageEncoderViT", lambda **given: vit(**given | sam))
    clip = lambda **given: CLIPVisionConfig(**given | _ENCODER)  # noqa: E731
    monkeypatch.setattr(deepseek_ocr, "CLIPVisionConfig", clip)
    qwen = partial(deepencoder2.build_qwen2_decoder_as_encoder, 1, 128, 2, 1, 96)
    monkeypatch.setattr(deepseek_ocr2, "build_qwen2_decoder_as_encoder", qwen)


def save_deepseek_ocr(version, folder):
    """The checkpoint as it is published, and the same weights with transformers' config.

    transformers has version 1 as Unlimited-OCR, which adds only a sliding window.
    """
    text = _TEXT | _EXPERTS
    own_text = text | {"mlp_layer_types": ["dense", "sparse"]}
    encoder = _ENCODER
    if version == 1:
        own_text |= {"layer_types": ["full_attention"] * 2}
    else:
        encoder = encoder | {"num_key_value_heads": 1, "rope_theta": 1e6, "vocab_size": 8}
    config = AutoConfig.for_model(
        "unlimited_ocr" if version == 1 else "deepseek_ocr2",
        text_config=own_text,
        vision_config={"sam_config": _SAM, "encoder_config": encoder},
        image_token_id=1,
    )
    judge = _save(config, folder / "judge")

    model = shutil.copytree(judge, folder / "model")
    _tokenizer("<image>", bos_token="<|endoftext|>").save_pretrained(model)
    if version == 1:  # which transformers drops, since no image passes through it
        tensors = load_file(model / "model.safetensors")
        tensors["model.vision_model.embeddings.patch_embedding.weight"] = torch.ones(128, 3, 14, 14)
        save_file(tensors, model / "model.safetensors")
    language = text | {"architectures": ["DeepseekV2ForCausalLM"], "first_k_dense_replace": 1}
    language |= {"use_mla": False, "kv_lora_rank": None, "q_lora_rank": None, "v_head_dim": 0}
    language |= {"qk_nope_head_dim": 0, "qk_rope_head_dim": 0}
    width = 256 if version == 1 else 128
    published = {
        "architectures": [f"DeepseekOCR{'2' * (version - 1)}ForCausalLM"],
        "model_type": "deepseek_vl_v2",
        "language_config": language,
        "projector_config": {"input_dim": width, "n_embed": 256, "projector_type": "linear"},
        "vision_config": {"image_size": 1024},
        "tile_tag": "2D",
    }
    Path(model, "config.json").write_text(json.dumps(published))
    return str(model), judge


def deepseek_inputs(version, picture):
    """The picture's tiles, cut by vLLM's processor, as transformers' model takes them."""
    size = 640 if version == 1 else 768
    tokenizer = _tokenizer("<image>", bos_token="<|endoftext|>")
    processor = DeepseekOCRProcessor(tokenizer, image_size=size, strategy=f"v{version}")
    cut = processor(prompt="<image>", images=[picture])
    inputs = {"pixel_values": cut["pixel_values"], "pixel_values_local": cut["images_crop"]}
    inputs["num_local_patches"] = [len(cut["images_crop"])]
    return inputs | ({"patches_grid": cut["images_spatial_crop"].tolist()} if version == 1 else {})
