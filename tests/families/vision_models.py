"""Tiny Qwen vision models with real head sizes, a photograph, and transformers as their judge."""

from functools import cache
from pathlib import Path

import torch
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    Qwen2_5_VLConfig,
    Qwen2_5_VLProcessor,
    Qwen2Tokenizer,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
    Qwen3VLConfig,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from tests.engines import assert_as_near_as, randomize

# Chelsea, by Stefan van der Walt: CC0, from scikit-image's data.
CAT = Image.open(Path(__file__).with_name("cat.jpg"))
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
_IDS = {"vision_start_token_id": 1, "vision_end_token_id": 2}
_IDS |= {"image_token_id": 3, "video_token_id": 4}


def byte_tokenizer(*special):
    special = [f"<|{name}|>" for name in ("endoftext", *special)]
    vocabulary = {token: at for at, token in enumerate(special + sorted(ByteLevel.alphabet()))}
    return Qwen2Tokenizer(vocabulary, [], extra_special_tokens=special[1:])


def save_tiny_qwen_vl(folder, seed=0):
    tokenizer = byte_tokenizer("vision_start", "vision_end", "image_pad", "video_pad")
    size = {"shortest_edge": 56 * 56, "longest_edge": 224 * 168}
    pictures, videos = Qwen2VLImageProcessor(size=size), Qwen2VLVideoProcessor(size=size)
    Qwen2_5_VLProcessor(pictures, tokenizer, videos).save_pretrained(folder)

    text = _text(tokenizer, mrope_section=[16, 24, 24])
    vision = {"depth": 2, "hidden_size": 160, "num_heads": 2, "intermediate_size": 96}
    vision |= {"out_hidden_size": 256, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    return _save(Qwen2_5_VLConfig(text_config=text, vision_config=vision, **_IDS), folder, seed)


def save_tiny_qwen3_vl(folder):
    """Its tower also adds features to the first layers of the language model."""
    tokenizer = byte_tokenizer("vision_start", "vision_end", "image_pad", "video_pad")
    size = {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
    pictures = Qwen2VLImageProcessor(size=size, patch_size=16)
    Qwen3VLProcessor(pictures, tokenizer, Qwen3VLVideoProcessor(size=size)).save_pretrained(folder)

    text = _text(tokenizer, mrope_section=[24, 20, 20], mrope_interleaved=True) | {"head_dim": 128}
    vision = {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 96}
    vision |= {"out_hidden_size": 256, "deepstack_visual_indexes": [0]}
    return _save(Qwen3VLConfig(text_config=text, vision_config=vision, **_IDS), folder)


def _text(tokenizer, **rope):
    text = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
    text |= {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    return text | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **rope}}


def _save(config, folder, seed=0):
    torch.manual_seed(seed)
    randomize(AutoModelForImageTextToText.from_config(config), 0.08).save_pretrained(folder)
    return str(folder)


@cache
def _transformers(model, dtype):
    load = AutoModelForImageTextToText.from_pretrained
    return load(model, dtype=dtype, attn_implementation="eager")


def _positions_as_trained(judge, inputs):
    """Qwen's paper and training code start what follows a video one past its largest position.
    transformers looks only at the height and width, so text would fall among the frames."""
    positions, kinds = judge.model.get_rope_index(**inputs)[0], inputs["mm_token_type_ids"][0]
    for at in range(1, len(kinds)):
        if kinds[at - 1] and not kinds[at]:
            positions[..., at:] += positions[..., :at].max() + 1 - positions[0, 0, at]
    return positions


def assert_sees_as_transformers(model, dtype, prompts, outputs, **processing):
    """Prompts are as vLLM takes them, with text and `multi_modal_data`."""
    processor, inputs = AutoProcessor.from_pretrained(model), []
    for prompt, output in zip(prompts, outputs, strict=True):
        media = {f"{kind}s": items for kind, items in prompt.get("multi_modal_data", {}).items()}
        if "videos" in media:
            media["videos"], media["video_metadata"] = map(list, zip(*media["videos"], strict=True))
            for clock in media["video_metadata"]:  # vLLM takes this option with the clock
                clock.pop("do_sample_frames", None)
        own = processor(text=prompt["prompt"], return_tensors="pt", **media, **processing)
        assert own["input_ids"][0].tolist() == output.prompt_token_ids
        inputs.append(own)
    assert_answers_as_transformers(model, dtype, inputs, outputs)


def assert_answers_as_transformers(model, dtype, inputs, outputs):
    """`inputs` has what transformers' model takes beside the tokens, for each output."""
    tokens = [(*output.prompt_token_ids, *output.outputs[0].token_ids) for output in outputs]
    inputs = dict(zip(tokens, inputs, strict=True))

    @torch.no_grad()
    def logits(tokens, dtype=torch.float32):
        own = dict(inputs[tuple(tokens)], input_ids=torch.tensor([tokens]), attention_mask=None)
        if (kinds := own.get("mm_token_type_ids")) is not None:
            own["mm_token_type_ids"] = torch.nn.functional.pad(
                kinds, (0, len(tokens) - kinds.shape[1])
            )
        own |= {name: own[name].to(dtype) for name in own if name.startswith("pixel_values")}
        judge = _transformers(model, dtype)
        if "second_per_grid_ts" in own:
            own["position_ids"] = _positions_as_trained(judge, own)
        return judge(**own, use_cache=False).logits[0].float()

    assert_as_near_as(logits, dtype, outputs)
