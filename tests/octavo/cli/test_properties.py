"""Flags and --config files in any spelling, with any value, and damaged."""

import json
import re
from dataclasses import fields
from unittest.mock import patch

import pytest
import typer
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from octavo.supervisor.layout import ServerSettings
from octavo_core.errors import StartupError
from octavo_core.settings.flags import flag_name
from octavo_core.settings.lora_modules import as_words, parse_lora_modules
from octavo_core.settings.vllm import flags
from tests.support.damage import (
    cases,
    edited,
    json_values,
    refused_only_with,
    spliced,
    texts_with,
)
from tests.support.vllm_flags import ROWS

USAGE_ERROR = typer.BadParameter.__base__
ACCEPTED = [row.words for row in ROWS if row.outcome != "refused"]
KEYS = ["method", "model", "num_speculative_tokens", "ngram", "image", "count", "name", "path"]
KEYS += ["kv_connector", "OffloadingConnector", "kv_connector_extra_config", "cpu_bytes_to_use"]
KEYS += ["backend", "pooling_type", "dimensions", "rope_type"]
FLAGS = sorted(
    {*flags.CONVERSIONS, *(name for name, rule in flags.RULES.items() if callable(rule))}
)
WORDS = ["auto", "-1", "32k", "1.5G", "9" * 5000 + "k", "image=1", "a=b"]
WORDS += ["[1]", "[[]]", '["a"', "[" * 5000]


@pytest.fixture
def serve(command, monkeypatch, tmp_path):
    """The model and the settings with which `octavo serve` would start."""
    monkeypatch.chdir(tmp_path)

    def serve(words, config=None):
        if config is not None:
            (tmp_path / "config.yaml").write_bytes(config)
            words = [*words, "--config", "config.yaml"]
        with patch("octavo.supervisor.server.run_server") as run_server:
            command.main(["serve", "acme/m", *words], standalone_mode=False)
        return run_server.call_args

    return serve


def outcome(serve, *arguments):
    try:
        return serve(*arguments)
    except (StartupError, USAGE_ERROR):
        return "refused"


@cases(0.3)
@given(st.lists(st.sampled_from(ACCEPTED), max_size=4, unique_by=lambda words: words[0]), st.data())
def test_published_flags_mean_the_same_in_any_order_and_spelling(serve, lines, data):
    plain = [words for words in lines if len(words) <= 2 and re.fullmatch(r"--[\w-]+", words[0])]
    respelt, saved = [], {}
    for flag, *values in data.draw(st.permutations(plain)):
        match data.draw(st.sampled_from(["joined", "underscores", "file"])):
            case "joined":
                respelt.append("=".join([flag, *values]))
            case "underscores":
                respelt += ["--" + flag[2:].replace("-", "_"), *values]
            case "file":
                saved[flag[2:]] = values[0] if values else True
    config = yaml.safe_dump(saved).encode(data.draw(st.sampled_from(["utf-8-sig", "utf-16"])))
    expected = outcome(serve, [word for words in plain for word in words])
    assert outcome(serve, respelt, config) == expected


def as_argument(value):
    return (
        (value if isinstance(value, str) else json.dumps(value))
        .replace("\0", "")
        .replace("\ud800", "\udcff")
    )


OBJECTS = [json.loads(word) for row in ROWS for word in row.words if word.startswith('{"')]
VALUES = st.sampled_from(WORDS) | json_values(KEYS) | edited(*OBJECTS, words=KEYS)


OWN = sorted(setting.name for group in fields(ServerSettings) for setting in fields(group.type))
NAMES = st.one_of(map(st.sampled_from, (FLAGS, OWN, sorted(flags.RULES))))


@cases(1)
@given(
    st.dictionaries(NAMES, VALUES, min_size=1, max_size=2),
    st.sampled_from([None, None, "", "", "", ".image", ".a.b", ".a+", "."]),
)
@example({"allowed_origins": "a"}, ".")
@example({"allowed_origins": "[" * 5000}, "")
@example({"max_model_len": "9" * 5000 + "k"}, None)
def test_any_value_of_any_flag_is_taken_or_refused(serve, options, path):
    """`path` follows each flag's name. With none, they are in a --config file."""
    with refused_only_with(StartupError, USAGE_ERROR):
        if path is None:
            serve([], yaml.safe_dump(options).encode())
        else:
            serve(
                [f"{flag_name(name)}{path}={as_argument(each)}" for name, each in options.items()]
            )


@pytest.mark.parametrize(
    "flag", ["--api-key.a", "--enable-lora.a", "--config.a", "--hf-overrides."]
)
def test_only_a_flag_that_takes_json_takes_a_path_into_it(serve, flag):
    with pytest.raises(USAGE_ERROR, match=f"No such option: {flag}"):
        serve([flag, "1"])


CONFIG = b"max-model-len: 4k\nserved-model-name: [a, b]\nhf-overrides: {a: &x [1], b: *x}\n"
SYNTAX = [b"&x ", b"*x", b"<<: ", b"? ", b"- ", b": ", b"\n", b"["]
SYNTAX += [b"!!set ", b"!!int ", b"!!bool "]


@cases(0.5)
@given(spliced(CONFIG, SYNTAX))
@example(b"seed: !!bool maybe")
@example(b"seed: !!timestamp now")
def test_a_damaged_config_file_is_read_or_refused(serve, config):
    with refused_only_with(StartupError, USAGE_ERROR):
        serve([], config)


PRINTABLE = texts_with(" ={}\"'\\😀")


@cases(0.5)
@given(st.dictionaries(PRINTABLE.map("a{}a".format), PRINTABLE, max_size=3))
def test_adapters_pass_through_a_variable_unchanged(paths):
    variable = " ".join(as_words({"name": name, "path": path} for name, path in paths.items()))
    assert parse_lora_modules(variable.split()) == paths
