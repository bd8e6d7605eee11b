"""A file that a user has edited gives the result of a clean one, or an error that names it."""

import json
import shutil
from pathlib import Path

import pytest
from vllm import SamplingParams
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.engines import configure, engine, generate, greedy, tokens_of
from vllm_cann import LaunchError


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return Path(shutil.copytree(tiny("qwen2"), tmp_path / "model"))


def test_stop_tokens_survive_a_byte_order_mark(model):
    with engine(str(model), enforce_eager=True) as llm:
        (tokens,) = tokens_of(generate(llm, [[5, 6]], greedy(6)))
    stops = {"eos_token_id": [2, tokens[2]]}
    (model / "generation_config.json").write_text(json.dumps(stops), "utf-8-sig")
    with engine(str(model), enforce_eager=True) as llm:
        outputs = generate(llm, [[5, 6]], SamplingParams(temperature=0, max_tokens=6))
    assert tokens_of(outputs) == [tokens[: tokens.index(tokens[2]) + 1]]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('{"eos_token_id": [2, 7], "top_k": 3}', "utf-16"),
        ('{"eos_token_id": ["2", 7.0], "top_k": "3"}', "utf-8"),
    ],
)
def test_a_generation_config_means_what_it_says(model, text, encoding):
    (model / "generation_config.json").write_text(text, encoding)
    config = configure(str(model)).model_config
    assert repr(config.try_get_generation_config()["eos_token_id"]) == "[2, 7]"
    assert config.get_diff_sampling_param() == {"top_k": 3}
    without_defaults = configure(str(model), generation_config="vllm").model_config
    assert without_defaults.try_get_generation_config()["eos_token_id"] == [2, 7]
    assert not without_defaults.get_diff_sampling_param()


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("generation_config.json", lambda text: text[:-3], "is not JSON"),
        ("generation_config.json", lambda _: '{"eos_token_id": "</s>"}', '"eos_token_id" has'),
        ("config.json", lambda text: f"\ufeff{text}", "byte-order mark"),
        ("config.json", lambda text: text.replace("false", '"false"'), "false without quotes"),
        ("config.json", lambda text: text.replace("{", '{"hidden_size": 64,', 1), "given 2 times"),
    ],
)
def test_a_file_that_would_be_misread_is_named(model, name, change, words):
    (model / name).write_text(change((model / name).read_text()))
    with pytest.raises(LaunchError, match=f"/{name}.*{words}"):
        configure(str(model))


def parse(*words):
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser.parse_args(["serve", "model", *map(str, words)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_means_what_it_says(tmp_path, encoding):
    text = 'enable_prefix_caching: false\nenforce-eager: "false"\napi-key:\nmax-num-seqs: 3\n'
    (path := tmp_path / "launch.yaml").write_text(text, encoding)
    flags = parse("--config", path)
    assert flags.enable_prefix_caching is flags.enforce_eager is False
    assert flags.api_key is None and flags.max_num_seqs == 3


@pytest.mark.parametrize(
    ("flag", "text", "words"),
    [
        ("--config", "a: [", "is not YAML"),
        ("--config", "", "has no options"),
        ("--config", "enforce-eager: maybe", "Write true or false"),
        ("--chat-template", "\ufeff{{ messages }}", "byte-order mark"),
    ],
)
def test_a_file_in_a_flag_is_checked(tmp_path, flag, text, words):
    (path := tmp_path / "file.yaml").write_text(text)
    with pytest.raises(LaunchError, match=words):
        parse(flag, path)
