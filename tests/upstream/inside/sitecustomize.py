"""Makes each of the plugin's workers note its model whenever it runs a step with tokens in it.

Python imports this file in every process of a run, however vLLM has started that process.
"""

import os
import sys
from functools import wraps
from importlib.machinery import PathFinder


def _noting(execute_model):
    @wraps(execute_model)
    def noted(worker, step):
        if step.total_num_scheduled_tokens:
            with open(os.environ["UPSTREAM_STEPS"], "a") as steps:  # noqa: PTH123
                print(worker.model_config.model, file=steps)
        return execute_model(worker, step)

    return noted


class _Finder:
    """Waits for vLLM to import the worker, so that the order of imports stays a user's."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "vllm_cann.worker.cpu":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_wrap(module):
            load(module)
            module.CpuWorker.execute_model = _noting(module.CpuWorker.execute_model)

        spec.loader.exec_module = load_and_wrap
        return spec


sys.meta_path.insert(0, _Finder)
