"""Installs the supervision wrappers around vLLM's functions, since vLLM has no hook for faults.
Each wrapper calls the original."""

# mypy: disable-error-code="method-assign, assignment"

import sys


def patch_engine() -> None:
    """Patch a process that has an engine core or an engine core's client."""
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.engine.core_client import MPClient
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    from vllm_cann.supervision import clients, executor

    MultiprocExecutor.collective_rpc = executor.collective_rpc
    MultiprocExecutor.register_failure_callback = executor.register_failure_callback
    MPClient.start_engine_core_monitor = clients.start_engine_core_monitor
    EngineCoreProc.process_input_sockets = clients.process_input_sockets


def patch_commands() -> None:
    """Patch the server's entry points, in a process that parses an engine's flags."""
    if "vllm.entrypoints.launchers.api_server.entry" not in sys.modules:  # a user's own program
        return
    from vllm.entrypoints.cli import serve
    from vllm.entrypoints.launchers.api_server import entry
    from vllm.entrypoints.launchers.dp_supervisor import DPSupervisor

    from vllm_cann.supervision import exit_status

    entry.serve_http = exit_status.serve_http
    DPSupervisor.run = exit_status.run_supervisor
    serve.run_server = exit_status.run_server
    serve.run_headless = exit_status.run_headless
    serve.run_multi_api_server = exit_status.run_multi_api_server
