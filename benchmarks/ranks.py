"""Engines of several ranks, which start in seconds: all fork from one process that has imported
vLLM. Requests go through vLLM's online client, so DP ranks idle as they do in a server."""

import asyncio
import json
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.servers import LOCAL_ONLY

LIMIT_SECONDS = 300
_VARIABLES = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
_VARIABLES |= {"HCCL_EXEC_TIMEOUT": "120"}
_running: list[object] = []


@dataclass(frozen=True)
class Ask:
    prompt: Any  # token ids, or one of vLLM's prompts
    params: Any
    rank: int | None = None  # of DP
    adapter: Any = None


# Requests that are sent together, or a method of the engine's client and its arguments.
Wave = Sequence[Ask] | tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Run:
    outputs: list[Any]  # and the message of each call or request that failed
    ranks: list[dict[str, Any]]  # what each worker saw while it served: see `Probe`
    preemptions: int


class Probe:
    """An extension of vLLM's worker."""

    def start_probe(self: Any) -> None:
        import torch

        from vllm_cann.config import Settings

        self._probing, self._counts, settings = ExitStack(), None, Settings.from_environment()
        self._shared_streams = streams = set()
        if not settings.chip:
            return
        from vllm_cann import simulator

        self._counts = self._probing.enter_context(simulator.install(settings.chip).counting())
        npu = torch.get_device_module("npu")
        for name, layer in self.get_model().named_modules():
            if name.endswith(("shared_experts", "shared_expert")):
                layer.register_forward_hook(
                    lambda *_: streams.add(npu.current_stream() != npu.default_stream())
                )

    def finish_probe(self: Any, folder: str) -> None:
        from vllm.distributed import get_world_group

        self._probing.close()
        runner, counts = self.model_runner, self._counts
        eplb, parameters = runner.loaded.eplb, runner.model.named_parameters()
        facts = {
            "steps": [
                [r.mode.name, r.tokens, n] for r, n in runner.state.graph_manager.steps.items()
            ],
            "overlapped_steps": runner.state.graph_manager.overlapped_steps,
            "shared_experts_ran_beside": any(self._shared_streams),
            "moves": eplb and eplb.moves,
            "loads": eplb and eplb.counts.tolist(),
            "shapes": {name: parameter.shape for name, parameter in parameters},
            "held": [layer.held for layer in runner.model.modules() if hasattr(layer, "held")],
            **{n: getattr(counts, n, None) for n in ("collectives", "bytes_sent", "operators")},
        }
        facts |= getattr(self, "more_facts", {})
        rank = f"{self.parallel_config.data_parallel_index:03}-{get_world_group().rank:03}"
        Path(folder, rank).write_text(json.dumps(facts))


def run(
    model: str, waves: Sequence[Wave], variables: Mapping[str, str] | None = None, **options: Any
) -> Run:
    result: Run = in_a_fork(_run, model, waves, variables or {}, options)
    return result


def in_a_fork(function: Callable[..., Any], *arguments: Any) -> Any:
    """Whatever processes it leaves are ended."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.preloaded"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        if not ours.poll(LIMIT_SECONDS):
            raise TimeoutError(f"{function.__name__} took more than {LIMIT_SECONDS} s.")
        result, failure = ours.recv()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # type: ignore[arg-type]
        process.join(30)
    if failure:
        raise RuntimeError(failure)
    return result


def _answer(pipe: Connection, function: Callable[..., Any], arguments: Any) -> None:
    os.setsid()
    os.environ.update(LOCAL_ONLY | _VARIABLES)
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def _run(model: str, waves: Sequence[Wave], variables: Mapping[str, str], options: Any) -> Run:
    from vllm import AsyncEngineArgs, PoolingParams
    from vllm.exceptions import RetryableRequestError
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.metrics.reader import get_metrics_snapshot

    from tests.engines import import_model

    os.environ.update(variables)
    import_model(model, options)
    defaults = {"skip_tokenizer_init": True, "worker_extension_cls": f"{__name__}.Probe"}
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model, **defaults | options))
    _running.append(engine)  # it is killed with its process: an orderly end takes seconds

    async def answer(ask: Ask, name: str) -> Any:
        prompt = {"prompt_token_ids": ask.prompt} if isinstance(ask.prompt, list) else ask.prompt
        if isinstance(ask.params, PoolingParams):
            stream = engine.encode(prompt, ask.params, name)
        else:
            where = {"lora_request": ask.adapter, "data_parallel_rank": ask.rank}
            stream = engine.generate(prompt, ask.params, name, **where)
        try:
            output = [output async for output in stream][-1]
        except RetryableRequestError as error:
            return str(error)
        if isinstance(ask.params, PoolingParams):  # a tensor would stay in this process's memory
            output.outputs.data = output.outputs.data.tolist()
        return output

    async def serve(folder: str) -> list[Any]:
        await engine.collective_rpc("start_probe")
        outputs = []
        for number, wave in enumerate(waves):
            if isinstance(wave, tuple):
                try:
                    await getattr(engine, wave[0])(**wave[1])
                except Exception as error:
                    outputs.append(str(error))
                continue
            # Paused until all have come, so that the same requests always share a step.
            await engine.pause_generation(mode="keep", clear_cache=False)
            num_sent = engine.output_processor.get_num_unfinished_requests
            answers = []
            for at, ask in enumerate(wave):  # one by one, or vLLM's threads could reorder them
                answers.append(asyncio.create_task(answer(ask, f"{number}-{at}")))
                while num_sent() < sum(not task.done() for task in answers):
                    await asyncio.sleep(0.002)  # `in_a_fork` has the time limit
            await engine.is_paused()  # the engines reply once they have read the requests
            await engine.resume_generation()
            outputs += await asyncio.gather(*answers)
        await engine.pause_generation(mode="keep", clear_cache=False)
        await engine.collective_rpc("finish_probe", args=(folder,))
        return outputs

    with tempfile.TemporaryDirectory() as folder:
        outputs = asyncio.new_event_loop().run_until_complete(serve(folder))
        ranks = [json.loads(file.read_text()) for file in sorted(Path(folder).iterdir())]
    metrics = (m for m in get_metrics_snapshot() if m.name == "vllm:num_preemptions")
    return Run(outputs, ranks, sum(metric.value for metric in metrics))
