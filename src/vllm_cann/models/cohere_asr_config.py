"""Cohere Transcribe's configuration, for checkpoints that have only transformers' fields."""

from typing import Any

from transformers.models.cohere_asr import configuration_cohere_asr

# The part of the architecture that transformers does not let a checkpoint change.
_FIXED_ENCODER = {
    "feat_out": -1,
    "causal_downsampling": False,
    "subsampling": "dw_striding",
    "self_attention_model": "rel_pos",
    "att_context_size": [-1, -1],
    "untie_biases": True,
    "conv_norm_type": "batch_norm",
    "conv_context_size": None,
}
# The defaults of transformers' feature extractor.
_FEATURES = {"sample_rate": 16000, "window_size": 0.025, "window_stride": 0.01, "n_fft": 512}
_CLIPS = {"sample_rate": 16000, "max_audio_clip_s": 35, "overlap_chunk_second": 5}


class CohereAsrConfig(configuration_cohere_asr.CohereAsrConfig):
    """vLLM reads the sizes from sections of the original checkpoint. This fills in missing ones."""

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if not hasattr(
            self, "head"
        ):  # with this field, vLLM builds the same prompt as transformers
            self.prompt_defaults: list[object] = []
        for name, value in self._original_fields().items():
            setattr(self, name, _completed(getattr(self, name, None), value))

    def _original_fields(self) -> dict[str, Any]:
        tower: Any = self.encoder_config
        encoder = {
            "feat_in": tower.num_mel_bins,
            "n_layers": tower.num_hidden_layers,
            "d_model": tower.hidden_size,
            "n_heads": tower.num_attention_heads,
            "ff_expansion_factor": tower.intermediate_size // tower.hidden_size,
            "xscaling": tower.scale_input,
            "use_bias": tower.attention_bias,
            "pos_emb_max_len": tower.max_position_embeddings,
            "conv_kernel_size": tower.conv_kernel_size,
            "subsampling_factor": tower.subsampling_factor,
            "subsampling_conv_channels": tower.subsampling_conv_channels,
        }
        decoder = {
            "hidden_size": self.hidden_size,
            "inner_size": self.intermediate_size,
            "hidden_act": self.hidden_act,
            "num_layers": self.num_hidden_layers,
            "num_attention_heads": self.num_attention_heads,
            "max_sequence_length": self.max_position_embeddings,
        }
        return _CLIPS | {
            "encoder": _FIXED_ENCODER | encoder,
            "transf_decoder": {"config_dict": decoder},
            "head": {"num_classes": self.vocab_size, "hidden_size": self.hidden_size},
            "preprocessor": _FEATURES | {"features": tower.num_mel_bins},
        }


def _completed(given: Any, defaults: Any) -> Any:
    if isinstance(given, dict) and isinstance(defaults, dict):
        return given | {name: _completed(given.get(name), defaults[name]) for name in defaults}
    return defaults if given is None else given
