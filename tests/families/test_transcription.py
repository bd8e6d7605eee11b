"""`vllm serve` on the audio files that people send. Whisper has its real weights."""

import base64
import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile
from scipy.signal import resample_poly
from vllm import SamplingParams

from benchmarks.servers import serve
from tests.engines import engine, runner_of
from tests.families.audio_models import (
    AMIABLE,
    CLIP,
    RATE,
    YOUNG_MAN,
    save_tiny_qwen3_asr,
    transcribing,
)
from tests.families.cases import runs
from tests.hub import WHISPER, downloaded
from vllm_cann.quantization.linear import QuantizedLinearMethod

VLLM = Path(sys.executable).with_name("vllm")
AS_FOR_USERS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
EVERYWHERE = runs("cpu a2 310p", rare="a2 310p")


def recording(samples, kind="WAV", rate=RATE, channels=1, subtype=None):
    samples = resample_poly(samples, rate, RATE) if rate != RATE else samples
    if channels == 2:  # only on the right, so that keeping the first channel would lose it
        samples = np.stack([np.zeros_like(samples), samples], 1)
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


_CUTS = {"WAV": 30, "FLAC": 20000, "MP3": 300}
BAD_FILES = [
    (b"not a recording" * 50, "Invalid or corrupted audio"),
    *((recording(YOUNG_MAN, kind)[:size], "cut short") for kind, size in _CUTS.items()),
    (recording(YOUNG_MAN[:0]), "has no samples"),
    (recording(YOUNG_MAN[:0], rate=44100), "has no samples"),
    (recording(YOUNG_MAN * np.nan, subtype="FLOAT"), "NaN or infinite|not finite"),
    (recording(YOUNG_MAN * 1e30, subtype="FLOAT"), "between -1 and 1"),
]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=300)


@pytest.fixture(scope="module")
def server():
    command = [VLLM, "serve", downloaded(WHISPER)]
    command += "--max-num-seqs", 4, "--max-num-batched-tokens", 3000
    command += "--kv-cache-memory-bytes", 2**26
    with serve(command, AS_FOR_USERS) as server:
        yield server


@pytest.fixture(scope="module")
def transcribe(server):
    client = client_of(server)

    def transcribe(content, **options):
        options = {"language": "en", "temperature": 0} | options
        return client.audio.transcriptions.create(model=WHISPER, file=("a", content), **options)

    return transcribe


def words(text):
    return " ".join(re.findall("[a-z]+", text.lower()))


@EVERYWHERE
def test_each_file_gets_its_own_words(transcribe):
    files = [
        recording(YOUNG_MAN),
        recording(AMIABLE, "WAV", 8000, channels=2),
        recording(YOUNG_MAN, "FLAC", 44100, channels=2),
        recording(AMIABLE, "MP3", 48000, channels=2),
        recording(YOUNG_MAN, "MP3", 22050),
    ]
    with ThreadPoolExecutor(len(files)) as pool:
        texts = [words(reply.text) for reply in pool.map(transcribe, files)]
    assert all(re.fullmatch("he was not .* young man", text) for text in texts[::2]), texts
    assert all(re.fullmatch("he might even have been made .* himself", t) for t in texts[1::2])


@EVERYWHERE
def test_a_long_file_is_split(transcribe):
    pause = np.zeros(26 * RATE, np.float32)
    text = transcribe(recording(np.concatenate([YOUNG_MAN, pause, pause[:RATE], AMIABLE]))).text
    assert re.fullmatch("he was not .* young man he might even .* himself", words(text))


@EVERYWHERE
def test_language_detection_timestamps_and_streaming(transcribe):
    file = recording(YOUNG_MAN)
    reply = transcribe(file, language=openai.omit, response_format="verbose_json")
    assert reply.language in ("en", "english") and words(reply.text).endswith("young man")
    assert 2 < reply.segments[-1].end < 4
    pieces = [chunk.choices[0]["delta"]["content"] for chunk in transcribe(file, stream=True)]
    assert len(pieces) > 1 and words("".join(pieces)).endswith("young man")


@EVERYWHERE
def test_a_bad_file_is_refused_and_the_server_lives(server, transcribe):
    for content, cause in [(b"", "Invalid or corrupted audio"), *BAD_FILES]:
        with pytest.raises(openai.BadRequestError, match=cause):
            transcribe(content)
    assert words(transcribe(recording(YOUNG_MAN)).text).endswith("young man")
    assert not re.search("torchcodec|Traceback", server.log.read_text())


@runs("cpu", rare="cpu")
def test_whisper_quantized_on_load_hears_the_same_words():
    options = {"skip_tokenizer_init": False, "max_num_batched_tokens": 1500, "max_num_seqs": 1}
    with engine(WHISPER, quantization="w8a8", **options) as llm:
        start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
        tokens = llm.get_tokenizer().encode(start, add_special_tokens=False)
        params = SamplingParams(temperature=0, max_tokens=20)
        (output,) = llm.generate(transcribing(AMIABLE, tokens), params, use_tqdm=False)
        decoder = runner_of(llm).model.model.decoder
        assert isinstance(
            decoder.layers[0].encoder_attn.kv_proj.quant_method, QuantizedLinearMethod
        )
    assert words(output.outputs[0].text) == "he might even have been made amiable himself"


@runs("cpu", rare="cpu")
def test_chat_takes_the_same_files(tmp_path):
    model = save_tiny_qwen3_asr(tmp_path)
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{% for part in m.content %}" + CLIP + "{% endfor %}{% endfor %}"
    )
    command = [VLLM, "serve", model, "--chat-template", template, "--max-num-seqs", 2]
    with serve([*command, "--dtype", "float32"], AS_FOR_USERS) as server:
        client = client_of(server)

        def chat(content):
            audio = {"data": base64.b64encode(content).decode(), "format": "wav"}
            messages = [
                {"role": "user", "content": [{"type": "input_audio", "input_audio": audio}]}
            ]
            options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
            return client.chat.completions.create(model=model, messages=messages, **options)

        for content, cause in [(b"", "is empty"), *BAD_FILES]:
            with pytest.raises(openai.BadRequestError, match=cause):
                chat(content)
        plain = chat(recording(YOUNG_MAN))
        assert chat(recording(YOUNG_MAN, "FLAC")).choices[0].logprobs == plain.choices[0].logprobs
        assert chat(recording(AMIABLE)).choices[0].logprobs != plain.choices[0].logprobs
        # The number of audio tokens shows that each was resampled.
        for file in ("WAV", 8000, 2), ("FLAC", 44100, 2), ("MP3", 48000, 1):
            assert (
                chat(recording(YOUNG_MAN, *file)).usage.prompt_tokens == plain.usage.prompt_tokens
            )
        reply = client.audio.transcriptions.create(
            model=model,
            file=("a", recording(AMIABLE, "MP3", 44100)),
            extra_body={"max_completion_tokens": 2},
        )
        assert reply.usage.seconds == 4
