import os
from copy import deepcopy
from functools import cache

import pytest


@pytest.fixture(scope="session")
def qwen_vl(tmp_path_factory):
    from tests.families.vision_models import save_tiny_qwen_vl

    return save_tiny_qwen_vl(tmp_path_factory.mktemp("qwen-vl"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of a tiny model for several ranks, by its name in the docs' table."""
    from tests.families.layouts import save_model

    return cache(lambda name: save_model(name, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def drafted(tmp_path_factory):
    """A tiny target's folder and a `speculative_config`, by a name in `drafters.METHODS`."""
    from tests.families.drafters import save_drafted

    @cache
    def saved(method, has_experts):
        return save_drafted(method, tmp_path_factory.mktemp(method), has_experts)

    # A copy, since vLLM writes into the dictionary.
    return lambda method, has_experts=False: deepcopy(saved(method, has_experts))


@pytest.fixture(scope="session")
def commands():
    from tests.families.nodes import Commands, why_no_nodes

    if reason := why_no_nodes():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    commands = Commands()
    yield commands
    commands.close()


@pytest.fixture
def nodes(commands):
    from tests.families.nodes import two_nodes

    with two_nodes() as nodes:
        yield nodes


@pytest.fixture
def site(commands, nodes, tmp_path):
    from tests.families.splitting import Site

    return Site(commands, nodes, tmp_path)
