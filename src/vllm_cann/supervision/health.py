"""Makes `/health` fail while an awake engine has incomplete weights and so fails its requests."""

import asyncio
import multiprocessing
from contextlib import suppress

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from vllm import envs
from vllm.entrypoints.serve.instrumentator import health

_ANSWER_SECONDS = 1  # an engine that takes longer is busy, for example with a reload


def check_weights_in_health(app: FastAPI) -> None:
    """Override `/health` in development mode, the only mode with routes that change weights."""
    # vLLM's multi-port DP supervisor would stop all servers if one failed its health check.
    is_supervised = multiprocessing.current_process().name.startswith("APIServer_DPRank_")
    if envs.VLLM_SERVER_DEV_MODE and not is_supervised:
        app.add_api_route("/health", _health, include_in_schema=False)
        app.router.routes.insert(0, app.router.routes.pop())  # the first matching route wins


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
