"""Cohere Transcribe, with its spectrogram computed on the host.

vLLM computes it on the device, and runs the convolutions channels-last, which torch_npu refuses.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BatchFeature, CohereAsrFeatureExtractor
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models import cohere_asr
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFieldConfig
from vllm.utils.math_utils import cdiv

from vllm_cann.errors import LaunchError

# transformers' feature extractor implements no other values.
_FIXED_FEATURES = {"window": "hann", "normalize": "per_feature", "log": True, "frame_splicing": 1}


class Processor(cohere_asr.CohereASRMultiModalProcessor):
    @cached_property
    def _extractor(self) -> CohereAsrFeatureExtractor:
        config = self.info.get_hf_config()
        given = config.preprocessor
        rate = given["sample_rate"]
        return CohereAsrFeatureExtractor(
            feature_size=given["features"],
            sampling_rate=rate,
            hop_length=int(given["window_stride"] * rate),
            win_length=int(given["window_size"] * rate),
            n_fft=given["n_fft"],
            preemphasis=given.get("preemph", 0.97),
            dither=given.get("dither", 1e-5),
            max_audio_clip_s=config.max_audio_clip_s,
        )

    def _call_hf_processor(
        self, hf_data: Mapping[str, object], hf_kwargs: Mapping[str, object]
    ) -> BatchFeature:
        output = super()._call_hf_processor(hf_data, hf_kwargs)
        del output["audio_num_samples"]
        output["input_features"] = [self._features(clip) for clip in output.pop("audio_pcm")]
        return output

    def _features(self, clip: Tensor) -> Tensor:
        """[frames, mel bins]. Normalizing them takes at least two frames."""
        extractor = self._extractor
        rate = extractor.sampling_rate
        shortest = 2 * extractor.hop_length / rate
        seconds = len(clip) / rate
        if not shortest <= seconds <= extractor.max_audio_clip_s:
            raise VLLMValidationError(
                f"The audio lasts {seconds:.3g} s, and this model takes {shortest:g} to "
                f"{extractor.max_audio_clip_s:g} s at a time."
            )
        features: Tensor = extractor(clip.numpy(), sampling_rate=rate)["input_features"][0]
        return features[: len(clip) // extractor.hop_length].to(self.info.ctx.model_config.dtype)

    def _get_mm_fields_config(self, *_: Any, **__: Any) -> Mapping[str, MultiModalFieldConfig]:
        return {"input_features": MultiModalFieldConfig.batched("audio")}


@MULTIMODAL_REGISTRY.register_processor(
    Processor,
    info=cohere_asr.CohereASRProcessingInfo,
    dummy_inputs=cohere_asr.CohereASRDummyInputsBuilder,
)
class CohereAsrForConditionalGeneration(cohere_asr.CohereAsrForConditionalGeneration):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for name, value in _FIXED_FEATURES.items():
            if self.config.preprocessor.get(name, value) != value:
                raise LaunchError(
                    f"Cohere Transcribe is supported only with {value!r} as the preprocessor's "
                    f"{name}. Serve another checkpoint."
                )
        # torch's embedding would break a graph on the CPU, whose token ids have 32 bits.
        decoder = self.model.decoder
        table = VocabParallelEmbedding(decoder.vocab_size, decoder.hidden_size)
        decoder.embedding.token_embedding = table
        # Most weights are in these, and a back end packs only vLLM's linear layers.
        layers = self.model.encoder.layers
        for name in [name for name, x in layers.named_modules() if isinstance(x, nn.Linear)]:
            plain: Any = layers.get_submodule(name)
            shape = plain.in_features, plain.out_features, plain.bias is not None
            layers.set_submodule(name, ReplicatedLinear(*shape, return_bias=False))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """transformers saves the original names with a prefix."""
        return super().load_weights((name.removeprefix("model."), x) for name, x in weights)

    def embed_multimodal(self, **kwargs: Any) -> list[Tensor]:
        """The scheduler counts no padding, so clips are encoded in batches that fit with it."""
        clips = list(kwargs["input_features"])
        encoder = self.model.encoder
        count = max(1, encoder.encoder_frame_cap // self._num_tokens(max(clips, key=len)))
        batches = (clips[start : start + count] for start in range(0, len(clips), count))
        return [encoded for batch in batches for encoded in self._encode(batch)]

    def _encode(self, clips: list[Tensor]) -> list[Tensor]:
        padded = clips[0].new_zeros(len(clips), *max(clips, key=len).shape)
        for row, clip in zip(padded, clips, strict=True):
            row[: len(clip)] = clip
        lengths = torch.tensor([len(clip) for clip in clips], device=padded.device)
        encoded = self.model.encoder(padded.transpose(1, 2), lengths)[0].transpose(1, 2)
        if projection := getattr(self.model, "encoder_decoder_proj", None):
            encoded = projection(encoded)
        return [row[: self._num_tokens(clip)] for row, clip in zip(encoded, clips, strict=True)]

    def _num_tokens(self, clip: Tensor) -> int:
        return cdiv(len(clip), self.model.encoder.subsampling_factor)
