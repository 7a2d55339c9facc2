"""vLLM's command lines, YAML files and variables, as far as the settings that they lead to."""

import json
import shlex
from dataclasses import asdict, fields

import pytest

from octavo.supervisor.layout import ServerSettings
from octavo_core.errors import StartupError
from octavo_core.settings.lora_modules import parse_lora_modules
from octavo_core.settings.vllm import flags
from octavo_core.settings.worker import WorkerSettings
from tests.support.vllm_flags import ROWS

OWN = {setting.name for group in fields(ServerSettings) for setting in fields(group.type)}


@pytest.fixture
def serve(command, monkeypatch):
    """The model and the settings with which `octavo serve` would start."""
    started = {}

    def record(model, settings):
        started.clear()
        started["model"] = model
        for group in asdict(settings).values():
            started.update(group)

    monkeypatch.setattr("octavo.supervisor.server.run_server", record)

    def serve(line):
        words = shlex.split(line) if isinstance(line, str) else line
        command.main(["serve", *words], standalone_mode=False)
        return dict(started)

    return serve


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path / 'config.yaml'}"

    return write


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.flag} {row.outcome}")
def test_a_published_flag_is_honoured_noted_or_refused_as_listed(serve, caplog, row):
    if row.outcome == "refused":
        with pytest.raises(
            StartupError, match=f"^{row.flag} asks for {row.expected}, which Octavo"
        ):
            serve(["m", *row.words])
        return
    settings = serve(["m", *row.words])
    if row.outcome == "honoured":
        name, _, value = row.expected.partition("=")
        assert (settings[name], caplog.messages) == (json.loads(value), [])
    else:
        [note] = caplog.messages
        assert " has no effect: " in note and row.expected in note


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--task generate", ("generate", "auto", None)),
        ("--task embed", ("pooling", "embed", None)),
        ("--task score", ("pooling", "auto", None)),
        ("--task auto --convert none", ("auto", "auto", None)),
        ("--convert classify --pooler-config.use_activation false", ("auto", "classify", False)),
        ("""--override-pooler-config '{"use_activation": true}'""", ("auto", "auto", True)),
    ],
)
def test_the_task_of_a_pooling_model_in_each_of_vllms_forms(serve, line, expected):
    settings = serve(f"m {line}")
    activation = (settings["pooler_config"] or {}).get("use_activation")
    assert (settings["runner"], settings["convert"], activation) == expected


def test_no_rule_is_hidden_by_another_or_by_a_flag_of_ours():
    names = [*flags.SWITCHES, *flags.LISTS, *flags.VALUED, *OWN]
    assert len(names) == len(set(names))
    assert {*flags.CONVERSIONS, *flags.ROUTER_ONLY} <= OWN
    assert {*flags.SHORT_FORMS.values()} <= {*names}


@pytest.mark.parametrize(
    ("vllms", "ours"),
    [
        ("--model m --gpu_memory_utilization=0.5", "m --gpu-memory-utilization 0.5"),
        ("-tp=2 -pp 2 -ep m", "m --tensor-parallel-size 2 --pipeline-parallel-size 2 -ep"),
        ("m --tensor-parallel 2", "m --tensor-parallel-size 2"),
        ("m --max-model-len 32k", "m --max-model-len 32000"),
        ("m --max-model-len 32K", "m --max-model-len 32768"),
        ("m --max-model-len 25.6k", "m --max-model-len 25600"),
        ("m --max-model-len -1 --dtype float", "m --dtype float32"),
        ("m --max-model-len auto --no-enforce-eager", "m"),
        ("--trust-remote-code m -O3 -cc.mode=3 --no-async-scheduling -q None", "m"),
        ("m --cudagraph-capture-sizes 1 2 4 --no-enable-lora", "m"),
        ("m --api-key a b", "m --api-key a --api-key b"),
        (
            """m --enable-lora --lora-modules a=x '{"name": "b", "path": "y"}'""",
            "m --enable-lora --lora-modules a=x --lora-modules b=y --lora-dtype auto",
        ),
        ("""m --allowed-origins '["*", "http://a"]'""", "m --allowed-origins * http://a"),
        ("m --calculate-kv-scales --kv-cache-dtype-skip-layers 0 --kv-cache-dtype float16", "m"),
        ("m --kv-offloading-size 8 --kv-offloading-backend native", "m --kv-offloading-size 8"),
        (
            "m --kv-offloading-size None --kv-offloading-backend lmcache --kv-transfer-config {}",
            "m",
        ),
        (
            """m --kv-transfer-config '{"kv_connector": "OffloadingConnector", "kv_role": "kv_both",
            "kv_connector_extra_config": {"cpu_bytes_to_use": 1610612736, "block_size": 64}}'""",
            "m --kv-offloading-size 1.5",
        ),
        ("m --shutdown-timeout 5", "m --drain-timeout 5"),
        (
            """m -sc '{"model": "d", "num_speculative_tokens": 2}'""",
            "m --spec-model d --spec-tokens 2",
        ),
        ("m -sc.method deepseek_mtp", "m --spec-method mtp"),
        ("m -sc.num_speculative_tokens 1", "m --spec-method mtp --spec-tokens 1"),
        ("m -sc.method eagle3 -sc.model d", "m --spec-method eagle3 --spec-model d"),
        (
            "m --speculative_config.method ngram --speculative-config.num_speculative_tokens=2",
            "m --spec-method ngram --spec-tokens 2",
        ),
        (
            """m --hf-overrides '{"a": {"x": 1}}' --hf-overrides.a.y 2k --hf-overrides.b+ p,q""",
            """m --hf-overrides '{"a": {"x": 1, "y": 2000}, "b": ["p", "q"]}'""",
        ),
        (
            """m --rope-scaling '{"factor": 4}' --hf-overrides '{"a": 1}' --rope-theta 1e6""",
            """m --hf-overrides '{"a": 1, "rope_scaling": {"factor": 4}, "rope_theta": 1e6}'""",
        ),
    ],
)
def test_vllms_spelling_gives_the_same_settings_as_ours(serve, vllms, ours):
    assert serve(vllms) == serve(ours)


OFFLOADER = (
    "--kv-transfer-config.kv_connector OffloadingConnector "
    "--kv-transfer-config.kv_connector_extra_config"
)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--kv-offloading-size 8 --kv-offloading-backend lmcache", "by lmcache.*leave the flag"),
        ("--kv-transfer-config.kv_connector NixlConnector", "NixlConnector.*--role"),
        (f"{OFFLOADER}.num_cpu_blocks 9", "num_cpu_blocks.*use --kv-offloading-size"),
        (f"{OFFLOADER}.spec_name TieringOffloadingSpec", "spec_name.*--kv-disk-path"),
        (f"{OFFLOADER}.cpu_bytes_to_use lots", "no number of cpu_bytes_to_use"),
        (f"{OFFLOADER}.cpu_bytes_to_use 1G --kv-offloading-size 2", "is set twice"),
        ("--kv-offloading-size -1", "--kv-offloading-size must be at least 0"),
        ("--kv-disk-size 4", "--kv-disk-size needs --kv-disk-path"),
        ("--kv-disk-path kv --kv-disk-size inf", "--kv-disk-size must be at most"),
        ("--kv-disk-path kv --kv-disk-size 0", "--kv-disk-size must be at least"),
        ("--kv-disk-path kv --kv-disk-size 1e-12", "--kv-disk-size must be at least"),
        ("--kv-offloading-size nan", "--kv-offloading-size must be at least"),
        ("--kv-disk-path '' --kv-disk-size 4", "--kv-disk-size needs --kv-disk-path"),
        ("--kv-disk-path k\0v", "--kv-disk-path must be a path"),
        ("--kv-disk-path kv --no-enable-prefix-caching", "-path needs --enable-prefix-caching"),
        ("--kv-offloading-size 1 --no-enable-prefix-caching", "needs --enable-prefix-caching"),
        ("--kv-transfer-config [1]", "--kv-transfer-config must be a JSON object"),
    ],
)
def test_kv_flags_that_cannot_work_say_what_to_use(serve, line, reason):
    with pytest.raises(StartupError, match=reason):
        serve(f"m {line}")


def test_kv_flags_come_from_variables_and_from_a_file(serve, config, monkeypatch):
    given = {"kv_offloading_size": 1.5, "kv_disk_path": "my kv", "kv_disk_size": 2}
    given["role"] = "decode"
    text = "\n".join(f"{name.replace('_', '-')}: {value}" for name, value in given.items())
    assert serve(f"m {config(text)}").items() >= given.items()
    offloader = "kv-transfer-config:\n kv_connector: OffloadingConnector\n"
    offloader += " kv_connector_extra_config: {cpu_bytes_to_use: 2147483648}"
    assert serve(f"m {config(offloader)}")["kv_offloading_size"] == 2
    for name, value in WorkerSettings(**given).variables().items():
        monkeypatch.setenv(name, value)
    assert serve("m").items() >= given.items()


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("m --served-model-name a b c", ("a", ("b", "c"))),
        ("--served-model-name a b m", ("a", ("b",))),
        ("--served-model-name a m --port 1", ("a", ())),
        ("m --served-model-name a --served-model-name b", ("b", ("a",))),
        ("m --served-model-name 'My model'", ("My model", ())),
    ],
)
def test_every_name_is_served(serve, line, names):
    settings = serve(line)
    assert settings["model"] == "m"
    assert (settings["served_model_name"], settings["served_model_alias"]) == names


def test_released_lines_keep_their_meaning(serve, monkeypatch):
    monkeypatch.setenv("OCTAVO_MODEL", "other")
    settings = serve("--api-key -k_1 m --port 1 --port 2 --chat-template --a_b=c.d")
    assert (settings["model"], settings["api_key"], settings["port"]) == ("m", ("-k_1",), 2)
    assert settings["chat_template"] == "--a_b=c.d"
    assert serve("-- -m")["model"] == "-m"
    assert serve("--port 1")["model"] == "other"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --max-model-lenn 5", "No such option: --max-model-lenn. Did you mean --max-model-len?"),
        ("m --frobnicate", "No such option: --frobnicate.$"),
        ("m -xyz 1", "No such option: -xyz"),
        ("m --port", "--port needs a value"),
        ("m --served-model-name --api-key secret", "--served-model-name needs a value"),
        ("m --api-key --port 1", "--api-key needs a value"),
        ("m --api-key -tp 2", "--api-key needs a value"),
        ("m --swap-space --api_key=secret", "--swap-space needs a value"),
        ("m --model n", r"extra argument \(m\)"),
        ("--api-key a b --served-model-name c d", "Put MODEL first"),
        ("m --enforce-eager=maybe", "true or false"),
        ("m --max-model-len 32q", "integer"),
        ("m --speculative-config {method:ngram}", "--speculative-config must be a JSON object"),
        ("m --spec-tokens 2 -sc.model d -sc.num_speculative_tokens 3", "set twice, to 2 and to 3"),
        ("m --allowed-origins [*]", "--allowed-origins holds a list that is not JSON"),
        ("m --kv-cache-dtype fp8 --calculate-kv-scales", "KV scales that are measured at start"),
        ("m --kv-cache-dtype fp8_e5m2 --kv-cache-dtype-skip-layers 0", "a KV type for each layer"),
        ("m --ssl-cert-reqs 2", "client certificates"),
        ("m --structured-outputs-config.reasoning_parser qwen3", "give --reasoning-parser"),
        ("m --uds u --tool-server t", "(?s)--uds asks for a Unix.*--tool-server asks for"),
        ("m --lora-modules a=x", "--lora-modules needs --enable-lora"),
        ("m --allowed-lora-sources /a", "--allowed-lora-sources needs --enable-lora"),
        ("m --enable-lora --lora-modules x", "--lora-modules takes NAME=PATH"),
        ("""m --enable-lora --lora-modules '{"name": "a"}'""", "--lora-modules takes NAME=PATH"),
        ("m --enable-lora --lora-modules a=x a=y", "gives a two paths"),
        ("m --enable-lora --lora-modules a,b=x", "no comma"),
    ],
)
def test_mistakes_are_named(serve, line, words):
    with pytest.raises(Exception, match=words) as refusal:
        serve(line)
    assert isinstance(refusal.value, StartupError) or refusal.value.exit_code == 2


YAML = """\
# A comment
model: m
tensor_parallel_size: 2
max-model-len: 8K
enforce-eager: yes
enable-prefix-caching: false
trust-remote-code: true
kernel-check: off
revision: 0123
served-model-name: [3.10, café]
api-key: 007
chat-template:
speculative-config:
  method: ngram
  num_speculative_tokens: 2
hf-overrides: '{"a": 1}'
"""
SAME = """m -tp 2 --max-model-len 8192 --enforce-eager --no-enable-prefix-caching --api-key 007
--kernel-check off --revision 0123 --served-model-name 3.10 café --spec-method ngram
--spec-tokens 2 --hf-overrides '{"a": 1}'"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_as_people_save_it_equals_its_flags(serve, config, encoding, newline):
    assert serve(config(YAML.replace("\n", newline), encoding)) == serve(SAME)


def test_a_flag_beats_the_file_which_beats_a_variable(serve, config, monkeypatch):
    monkeypatch.setenv("OCTAVO_MAX_MODEL_LEN", "5")
    monkeypatch.setenv("OCTAVO_ENFORCE_EAGER", "1")
    settings = serve(f"n -tp 4 --no-enforce-eager --api-key k {config(YAML)}")
    assert (settings["model"], settings["tensor_parallel_size"]) == ("n", 4)
    assert (settings["enforce_eager"], settings["api_key"]) == (False, ("k",))
    assert settings["max_model_len"] == 8192


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prot: 1", "config.yaml: No such option: --prot"),
        ("- port", "must hold lines"),
        ("a: 1\n\tb: 2", "(?s)cannot be read.*line 2"),
        ("hf-overrides: !!python/name:print", "cannot be read"),
        ("config: other.yaml", "another --config"),
        ("revision: [a, b]", "revision takes one value"),
        ("api-key:", "would leave the server open"),
        ("api-key: [a, null]", "a list of words"),
        ("served-model-name: {a: b}", "a list of words"),
        ("uds: socket", "a Unix socket"),
    ],
)
def test_a_bad_config_file_is_named(serve, config, text, words):
    with pytest.raises(StartupError, match=words):
        serve(f"m {config(text)}")


def test_vllms_variable_gives_the_key_unless_another_is_given(serve, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("OCTAVO_API_KEY", "")  # as docker-compose.yml leaves it
    assert (serve("m")["api_key"], caplog.messages) == (("secret",), [])
    monkeypatch.setenv("VLLM_USE_V1", "1")
    assert serve("m --api-key own")["api_key"] == ("own",)
    assert caplog.messages == ["These variables have no effect: VLLM_API_KEY, VLLM_USE_V1."]
    monkeypatch.setenv("VLLM_API_KEY", "two words")
    with pytest.raises(StartupError, match="VLLM_API_KEY must be one word"):
        serve("m")


def test_adapters_with_spaces_reach_a_worker_through_its_variables(serve, config, monkeypatch):
    text = "enable-lora: true\nlora-modules:\n- a=/my files/a\n"
    text += "- {name: b=c, path: b, base_model_name: m}"
    given = serve(f"m {config(text)}")["lora_modules"]
    for name, value in WorkerSettings(enable_lora=True, lora_modules=given).variables().items():
        monkeypatch.setenv(name, value)
    assert parse_lora_modules(serve("m")["lora_modules"]) == {"a": "/my files/a", "b=c": "b"}


@pytest.mark.parametrize(
    "words",
    [
        """--limit-mm-per-prompt '{"image": 4, "video": 1}'""",
        "--limit-mm-per-prompt.image 4 --limit-mm-per-prompt.video=1",
        "--limit-mm-per-prompt image=4,video=1",
    ],
)
def test_a_limit_on_images_in_each_of_vllms_forms(serve, words):
    assert serve(f"m {words}")["limit_mm_per_prompt"] == {"image": 4, "video": 1}


@pytest.mark.parametrize("count", ["-1", "1.5", "true", "many", "99999999999"])
def test_a_limit_on_images_is_a_count(serve, count):
    with pytest.raises(StartupError, match="--limit-mm-per-prompt must give a count of images"):
        serve(f"m --limit-mm-per-prompt.image={count}")
