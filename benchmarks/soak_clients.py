"""The soak's clients: what they ask, and how they judge each answer."""

import asyncio
import json
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from pydoc_data.topics import topics
from typing import Any

import aiohttp

from benchmarks.speculation import PROMPTS

Body = dict[str, Any]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MODEL_LENGTH, MOST_WORDS, MOST_TOKENS = 2048, 400, 256
WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]
QUESTIONS = [prompt for task in PROMPTS.values() for prompt in task]
REPEATED = QUESTIONS[::10]
SAMPLING: list[Body] = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.1, "frequency_penalty": 0.2},
    {"temperature": 0, "logprobs": 3},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
    {"temperature": 1, "min_p": 0.05, "n": 2},
]
INVALID: dict[str, Body | bytes] = {
    "broken JSON": b'{"prompt": "Hello',
    "no prompt": {"max_tokens": 4},
    "an empty prompt": {"prompt": []},
    "too long a prompt": {"prompt": [5] * (MODEL_LENGTH + 1)},
    "too long an answer": {"prompt": "Hello", "max_tokens": MODEL_LENGTH + 1},
    "an unknown token": {"prompt": [5, 10**7]},
    "an unknown model": {"prompt": "Hello", "model": "another"},
    "a negative temperature": {"prompt": "Hello", "temperature": -1, "stream": True},
    "a bias on an unknown token": {"prompt": "Hello", "logit_bias": {"10000000": 1}},
    "too many logprobs": {"prompt": "Hello", "logprobs": 1000},
    "a broken grammar": {"prompt": "Hello", "structured_outputs": {"regex": "(a"}},
}


class WrongAnswerError(Exception):
    pass


class Clients:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._answers: dict[str, str] = {}
        self.done: Counter[str] = Counter()  # by kind of request
        self.failures: dict[str, list[str]] = {}  # likewise
        self.sequences = 0  # that were answered to their end
        self.dropped_streams: list[str] = []  # their ids

    async def learn_answers(self) -> None:
        """One at a time, from the idle server."""
        for question in REPEATED:
            self._answers[question] = await self._answer(question)

    async def run(self, seed: int, until: float) -> None:
        shares = {self.plain: 30, self.streamed: 35, self.repeated: 10, self.invalid: 10}
        shares |= {self.dropped_stream: 10, self.dropped_early: 5}
        dice = random.Random(seed)
        while time.monotonic() < until:
            [ask] = dice.choices(list(shares), list(shares.values()))
            try:
                await ask(dice)
            except (WrongAnswerError, aiohttp.ClientError, TimeoutError) as error:
                self.failures.setdefault(ask.__name__, []).append(repr(error))
                await asyncio.sleep(1)  # the server may be gone
            else:
                self.done[ask.__name__] += 1

    async def plain(self, dice: random.Random) -> None:
        body = _completion(dice)
        self._count(body, (await self._post(COMPLETIONS, body))["usage"])

    async def streamed(self, dice: random.Random) -> None:
        body = _completion(dice) | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._session.post(COMPLETIONS, json=body) as reply:
            chunks = [chunk async for chunk in _chunks(reply)]
        self._count(body, chunks[-1]["usage"])

    async def repeated(self, dice: random.Random) -> None:
        """Greedy tokens do not depend on batching, drafts or preemption."""
        question = dice.choice(REPEATED)
        if (answer := await self._answer(question)) != self._answers[question]:
            raise WrongAnswerError(f"{answer!r}, and when idle {self._answers[question]!r}")

    async def invalid(self, dice: random.Random) -> None:
        name, body = dice.choice(list(INVALID.items()))
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        async with self._session.post(COMPLETIONS, data=data, headers=headers) as reply:
            if not 400 <= reply.status < 500:
                raise WrongAnswerError(f"{name} got {reply.status}: {(await reply.text())[:200]}")

    async def dropped_stream(self, dice: random.Random) -> None:
        body, wanted = _endless(dice) | {"stream": True}, _between(dice, 1, 32)
        async with self._session.post(COMPLETIONS, json=body) as reply:
            chunks = _chunks(reply)
            for _ in range(wanted):
                if (chunk := await anext(chunks, None)) is None:
                    raise WrongAnswerError("the stream ended early")
            reply.close()
        assert chunk is not None
        self.dropped_streams.append(chunk["id"])

    async def dropped_early(self, dice: random.Random) -> None:
        """As a rule while it is queued, or in its prompt."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._post(COMPLETIONS, _endless(dice)), dice.uniform(0.01, 2))
            raise WrongAnswerError("the answer ended early")

    async def _answer(self, question: str) -> str:
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": 64}
        reply = await self._post(CHAT, body | {"temperature": 0})
        self.sequences += 1
        return str(reply["choices"][0]["message"]["content"])

    async def _post(self, route: str, body: Body) -> Any:
        async with self._session.post(route, json=body) as reply:
            await _require_success(reply)
            return await reply.json()

    def _count(self, body: Body, usage: Body) -> None:
        self.sequences += (sequences := body.get("n", 1))
        if usage["completion_tokens"] != sequences * body["max_tokens"]:
            raise WrongAnswerError(f"{usage} for {sequences} of {body['max_tokens']} tokens")


def _between(dice: random.Random, least: int, most: int) -> int:
    """Evenly over the orders of magnitude."""
    return round(math.exp(dice.uniform(math.log(least), math.log(most))))


def _completion(dice: random.Random) -> Body:
    start = dice.randrange(len(WORDS) - MOST_WORDS)
    prompt = " ".join(WORDS[start : start + _between(dice, 4, MOST_WORDS)])
    body = {"prompt": prompt, "max_tokens": _between(dice, 1, MOST_TOKENS), "ignore_eos": True}
    return body | dice.choice(SAMPLING)


def _endless(dice: random.Random) -> Body:
    """Too long to end before its client hangs up."""
    return _completion(dice) | {"max_tokens": MODEL_LENGTH // 2, "n": 1}


async def _require_success(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        raise WrongAnswerError(f"{reply.status}: {(await reply.text())[:200]}")


async def _chunks(reply: aiohttp.ClientResponse) -> AsyncIterator[Body]:
    await _require_success(reply)
    async for line in reply.content:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            if "error" in (chunk := json.loads(line[5:])):
                raise WrongAnswerError(str(chunk))
            yield chunk
    raise WrongAnswerError("the stream broke off")
