"""Tiny speech models with real head sizes, two recordings, and transformers as their judge."""

from functools import cache
from pathlib import Path

import soundfile
import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

from tests.engines import assert_as_near_as, randomize
from tests.families.vision_models import byte_tokenizer

# Two sentences of Jane Austen's "Sense and Sensibility", read for LibriVox, whose recordings are in
# the public domain. They are librivox/sense_and_sensibility_01_austen_64kb-0880.wav and -0930.wav
# of Carnegie Mellon University's PocketSphinx (Debian's pocketsphinx-testdata), sample for sample.
YOUNG_MAN, RATE = soundfile.read(Path(__file__).with_name("young-man.flac"), dtype="float32")
AMIABLE, _ = soundfile.read(Path(__file__).with_name("amiable.flac"), dtype="float32")
CLIP = "<|audio_start|><|audio_pad|><|audio_end|>"
START = 1  # the first token of an encoder-decoder's prompts

_QWEN_TOKENS = {"audio_bos": "audio_start", "audio_eos": "audio_end", "audio": "audio_pad"}
_QWEN_TOKENS |= {"vision_bos": "vision_start", "vision_eos": "vision_end"}
_QWEN_TOKENS |= {"image": "image_pad", "video": "video_pad"}
# Attention's windows are of two seconds, so each recording has two.
_QWEN_TOWER = {"d_model": 128, "encoder_attention_heads": 2, "encoder_layers": 2}
_QWEN_TOWER |= {"encoder_ffn_dim": 96, "downsample_hidden_size": 16, "output_dim": 256}
_QWEN_TOWER |= {"n_window": 50, "n_window_infer": 200, "conv_chunksize": 500}
_QWEN_TEXT = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
_QWEN_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
_QWEN_TEXT |= {"max_position_embeddings": 512, "bos_token_id": 0, "eos_token_id": 0}
_MROPE = {"rope_type": "default", "rope_theta": 100.0}
_MROPE |= {"mrope_section": [24, 20, 20], "mrope_interleaved": True}


def save_tiny_whisper(folder, seed=0):
    """It hears three seconds, as 150 keys: more than its longest text, and no whole block."""
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|startofprev|>"]
    vocabulary = {token: at for at, token in enumerate(special + sorted(ByteLevel.alphabet()))}
    tokenizer = hf.WhisperTokenizer(vocabulary, [], extra_special_tokens=special[1:])
    features = hf.WhisperFeatureExtractor(chunk_length=3)
    hf.WhisperProcessor(features, tokenizer).save_pretrained(folder)

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    options = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    options |= {"d_model": 128, "max_source_positions": 150, "max_target_positions": 64}
    options |= {"vocab_size": len(tokenizer), "decoder_start_token_id": START}
    options |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = hf.WhisperConfig(**options, begin_suppress_tokens=None)
    return _save(hf.WhisperForConditionalGeneration, config, folder, seed, 0.12)


def save_tiny_cohere(folder):
    """It is saved with transformers' fields alone."""
    tokenizer = byte_tokenizer("startoftranscript")
    tokenizer.save_pretrained(folder)
    hf.CohereAsrFeatureExtractor().save_pretrained(folder)
    tower = {"hidden_size": 160, "intermediate_size": 320, "num_hidden_layers": 2}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "subsampling_conv_channels": 16}
    options = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2}
    options |= {"num_attention_heads": 2, "max_position_embeddings": 64, "eos_token_id": 0}
    options |= {"vocab_size": len(tokenizer), "decoder_start_token_id": START}
    config = hf.CohereAsrConfig(encoder_config=tower, **options)
    return _save(hf.CohereAsrForConditionalGeneration, config, folder, deviation=0.12)


def save_tiny_qwen3_asr(folder):
    tokenizer = _qwen_tokenizer()
    hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(), tokenizer).save_pretrained(folder)
    text = _QWEN_TEXT | {"vocab_size": len(tokenizer), "rope_parameters": _MROPE}
    ids = {"audio_token_id": tokenizer.audio_token_id, "pad_token_id": 0, "eos_token_id": 0}
    config = hf.Qwen3ASRConfig(audio_config=dict(_QWEN_TOWER), text_config=text, **ids)
    return _save(hf.Qwen3ASRForConditionalGeneration, config, folder)


def save_tiny_qwen3_omni(folder):
    tokenizer = _qwen_tokenizer()
    size = {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
    pictures = hf.Qwen2VLImageProcessor(size=size, patch_size=16)
    videos = hf.Qwen2VLVideoProcessor(size=size, patch_size=16)
    features = hf.WhisperFeatureExtractor(feature_size=128, chunk_length=4)
    hf.Qwen3OmniMoeProcessor(pictures, videos, features, tokenizer).save_pretrained(folder)

    text = _QWEN_TEXT | {"vocab_size": len(tokenizer), "rope_parameters": _MROPE}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    vision = {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 96}
    vision |= {"out_hidden_size": 256, "deepstack_visual_indexes": [0]}
    vision |= {"image_size": 768, "apply_vit_abs_pos_embed": True}
    thinker = {"text_config": text, "vision_config": vision, "audio_config": dict(_QWEN_TOWER)}
    for name, token in _QWEN_TOKENS.items():
        thinker[f"{token.removesuffix('_pad')}_token_id"] = getattr(tokenizer, f"{name}_token_id")
    config = hf.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    return _save(hf.Qwen3OmniMoeForConditionalGeneration, config, folder)


def _qwen_tokenizer():
    tokenizer = byte_tokenizer(*_QWEN_TOKENS.values())
    named = {f"{name}_token": f"<|{token}|>" for name, token in _QWEN_TOKENS.items()}
    return hf.Qwen2Tokenizer(tokenizer.get_vocab(), [], extra_special_tokens=named)


def _save(model_class, config, folder, seed=0, deviation=0.08):
    torch.manual_seed(seed)
    model = model_class(config)
    for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm1d)):
        norm.running_mean.normal_(std=0.2)
        norm.running_var.uniform_(0.5, 2)
    randomize(model, deviation)
    for name, weight in model.named_parameters():
        if "subsampling.layers" in name and weight.dim() > 1:  # or biases would drown the audio
            weight.data *= 4
    model.save_pretrained(folder)
    return str(folder)


@cache
def _transformers(model, dtype):
    model_class = getattr(hf, hf.AutoConfig.from_pretrained(model).architectures[0])
    judge = model_class.from_pretrained(model, dtype=dtype, attn_implementation="eager")
    return getattr(judge, "thinker", judge)


def transcribing(clip, tokens):
    """An encoder-decoder's prompt."""
    heard = {"prompt": "", "multi_modal_data": {"audio": (clip, RATE)}}
    return {"encoder_prompt": heard, "decoder_prompt": {"prompt_token_ids": tokens}}


def assert_transcribes_as_transformers(model, dtype, prompts, outputs):
    extract = hf.AutoFeatureExtractor.from_pretrained(model)
    features = {}
    for prompt, output in zip(prompts, outputs, strict=True):
        clip, _ = prompt["encoder_prompt"]["multi_modal_data"]["audio"]
        tokens = *output.prompt_token_ids, *output.outputs[0].token_ids
        assert tokens not in features
        features[tokens] = extract(clip, sampling_rate=RATE, return_tensors="pt")

    @torch.no_grad()
    def logits(tokens, dtype=torch.float32):
        judge = _transformers(model, dtype)
        heard = features[tuple(tokens)]
        inputs = heard.input_features.to(dtype), heard.get("attention_mask")
        return judge(*inputs, decoder_input_ids=torch.tensor([tokens])).logits[0].float()

    assert_as_near_as(logits, dtype, outputs)


def assert_hears_as_transformers(model, dtype, prompts, outputs):
    """For a decoder-only model. Prompts have text and `multi_modal_data`."""
    processor = hf.AutoProcessor.from_pretrained(model)
    inputs = {}
    for prompt, output in zip(prompts, outputs, strict=True):
        media = prompt.get("multi_modal_data", {})
        media = {"images" if kind == "image" else kind: items for kind, items in media.items()}
        own = processor(text=prompt["prompt"], return_tensors="pt", **media)
        assert own["input_ids"][0].tolist() == output.prompt_token_ids
        inputs[(*output.prompt_token_ids, *output.outputs[0].token_ids)] = own

    @torch.no_grad()
    def logits(tokens, dtype=torch.float32):
        own = {
            n: x.to(dtype) if x.is_floating_point() else x for n, x in inputs[(*tokens,)].items()
        }
        ids = torch.tensor([tokens])
        own |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        judge = _transformers(model, dtype)
        judge.rope_deltas = None  # Qwen3-Omni would reuse those of the last call
        return judge(**own, use_cache=False).logits[0].float()

    assert_as_near_as(logits, dtype, outputs)
