"""Makes a broken or empty audio file the client's error, whichever library decodes it."""

from typing import Any

import soundfile
from vllm.multimodal.media import audio

_load_with_soundfile = audio.load_audio_soundfile


def patch_audio_loader() -> None:
    audio.load_audio_soundfile = _load_or_refuse


def _load_or_refuse(*args: Any, **kwargs: Any) -> tuple[Any, int]:
    """vLLM's other decoders raise `ValueError`, to which its server answers with status 400."""
    try:
        samples, rate = _load_with_soundfile(*args, **kwargs)
    except soundfile.LibsndfileError as error:
        if error.code in audio._BAD_SF_CODES:  # another format, which vLLM gives to FFmpeg next
            raise
        raise ValueError(
            "Invalid or corrupted audio data: the file is cut short or damaged. Send a complete "
            "WAV, FLAC or MP3 file."
        ) from error
    if not samples.size:  # a model would pad it, and may make words up for the silence
        raise ValueError("The audio file has no samples.")
    return samples, rate
