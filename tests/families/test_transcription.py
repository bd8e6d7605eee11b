"""`vllm serve openai/whisper-tiny` on real speech, in the files that people send."""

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

from benchmarks.servers import serve
from tests.families.audio_models import AMIABLE, RATE, YOUNG_MAN
from tests.families.cases import runs
from tests.hub import WHISPER, downloaded

pytestmark = runs("cpu a2 310p", rare="a2 310p")


def recording(samples, kind="WAV", rate=RATE, channels=1, subtype=None):
    samples = resample_poly(samples, rate, RATE) if rate != RATE else samples
    if channels == 2:  # only on the right, so that keeping the first channel would lose it
        samples = np.stack([np.zeros_like(samples), samples], 1)
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


@pytest.fixture(scope="module")
def server():
    command = [Path(sys.executable).with_name("vllm"), "serve", downloaded(WHISPER)]
    command += "--max-num-seqs", 4, "--max-num-batched-tokens", 3000
    command += "--kv-cache-memory-bytes", 2**26
    with serve(command, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def transcribe(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=300)

    def transcribe(content, **options):
        options = {"language": "en", "temperature": 0} | options
        return client.audio.transcriptions.create(model=WHISPER, file=("a", content), **options)

    return transcribe


def words(text):
    return " ".join(re.findall("[a-z]+", text.lower()))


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
    print(texts)
    assert all(re.fullmatch("he was not .* young man", text) for text in texts[::2]), texts
    assert all(re.fullmatch("he might even have been made .* himself", t) for t in texts[1::2])


def test_a_long_file_is_split(transcribe):
    pause = np.zeros(26 * RATE, np.float32)
    text = transcribe(recording(np.concatenate([YOUNG_MAN, pause, pause[:RATE], AMIABLE]))).text
    assert re.fullmatch("he was not .* young man he might even .* himself", words(text))


def test_language_detection_timestamps_and_streaming(transcribe):
    file = recording(YOUNG_MAN)
    reply = transcribe(file, language=openai.omit, response_format="verbose_json")
    assert reply.language in ("en", "english") and words(reply.text).endswith("young man")
    assert 2 < reply.segments[-1].end < 4
    pieces = [chunk.choices[0]["delta"]["content"] for chunk in transcribe(file, stream=True)]
    assert len(pieces) > 1 and words("".join(pieces)).endswith("young man")


def test_a_bad_file_is_refused_and_the_server_lives(server, transcribe):
    for content, cause in [
        (b"", "Invalid or corrupted audio"),
        (b"not a recording" * 50, "Invalid or corrupted audio"),
        (recording(YOUNG_MAN)[:30], "Invalid or unsupported audio file"),
        (recording(YOUNG_MAN, "FLAC")[:20000], "Invalid or unsupported audio file"),
        (recording(YOUNG_MAN[:0]), "has no samples"),
        (recording(YOUNG_MAN * np.nan, subtype="FLOAT"), "NaN or infinite samples"),
        (recording(YOUNG_MAN * 1e30, subtype="FLOAT"), "between -1 and 1"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            transcribe(content)
    assert words(transcribe(recording(YOUNG_MAN)).text).endswith("young man")
    assert "torchcodec" not in server.log.read_text()
