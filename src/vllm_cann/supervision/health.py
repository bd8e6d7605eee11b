"""`/health` fails while an engine that is awake has no whole weights, and so fails its requests."""

import asyncio
import multiprocessing
from contextlib import suppress

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from vllm import envs
from vllm.entrypoints.serve.instrumentator import health

_ANSWER_SECONDS = 1  # an engine that takes longer is at work, as on a reload


def check_weights_in_health(app: FastAPI) -> None:
    """Only a server in development mode has routes that change weights."""
    # vLLM's supervisor of several ports would end all servers at a failure.
    is_supervised = multiprocessing.current_process().name.startswith("APIServer_DPRank_")
    if envs.VLLM_SERVER_DEV_MODE and not is_supervised:
        app.add_api_route("/health", _health, include_in_schema=False)
        app.router.routes.insert(0, app.router.routes.pop())  # the first that matches is taken


async def _health(request: Request) -> Response:
    response: Response = await health.health(request)
    if response.status_code != 200 or (engine := health.engine_client(request)) is None:
        return response
    with suppress(TimeoutError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            problems = (
                [] if await engine.is_sleeping() else await engine.collective_rpc("weights_problem")
            )
            for problem in filter(None, problems):
                return JSONResponse({"status": "not_ready", "message": problem}, status_code=503)
    return response
