"""GGUF files that the gguf package writes with drawn contents, and damaged ones."""

import json

import gguf
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.checkpoint.gguf.architectures import ARCHITECTURES
from gpu_worker.checkpoint.gguf.choice import read_choice
from gpu_worker.checkpoint.gguf.file import FLOAT_TYPES, QUANTIZED_TYPES, open_gguf
from gpu_worker.checkpoint.gguf.tokenizer import tokenizer_files
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from tests.support.damage import cases, edited, refused_only_with, spliced
from tests.support.sentencepieces import train_sentencepiece

Kind = gguf.GGUFValueType
NUMBERS = gguf.GGUFReader.gguf_scalar_to_np
KEYS = {
    "block_count": 2,
    "context_length": 64,
    "embedding_length": 32,
    "feed_forward_length": 32,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.key_length_swa": 16,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.sliding_window": 8,
    "attention.sliding_window_pattern": [True, False],
    "rope.freq_base": 1e4,
    "logit_scale": 1.0,
    **dict.fromkeys(["ssm.conv_kernel", "ssm.group_count", "ssm.time_step_rank"], 2),
    **dict.fromkeys(["ssm.state_size", "ssm.inner_size"], 16),
}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.dimension_count": 16}
YARN["rope.scaling.original_context_length"] = 16
VOCABULARY = {
    "model": "gpt2",
    "pre": "qwen2",
    "tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "[PAD6]"],
    "token_type": [2, 3, 3, 1, 1, 1, 5],
    "scores": [0.0] * 7,
    "merges": ["a b"],
    "bos_token_id": 1,
    "eos_token_id": 2,
    "add_bos_token": True,
}
TENSORS = {
    "token_embd.weight": np.ones((7, 32), np.float16),
    "output_norm.weight": np.ones(32, np.float32),
    **{f"blk.{n}.attn_{x}.weight": np.ones((32, 32), np.float16) for n in (0, 1) for x in "qk"},
}


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def storable(value):
    """Whether GGUF has a type for it."""
    if isinstance(value, list):
        return len({*map(type, value)}) == 1 and all(map(storable, value))
    if isinstance(value, str):
        return "\ud800" not in value
    return isinstance(value, int | float) and not abs(value) >= 2**63


def write_model(path, architecture="llama", keys=KEYS, vocabulary=VOCABULARY):
    writer = gguf.GGUFWriter(path, architecture)
    for prefix, values in ((architecture, keys), ("tokenizer.ggml", vocabulary)):
        for key, value in values.items() if isinstance(values, dict) else ():
            if storable(value) and storable(key):
                add_value(writer, f"{prefix}.{key}", value)
    rope = {"rope_freqs.weight": np.ones(8, np.float32)} if architecture == "gemma4" else {}
    for name, values in (TENSORS | rope).items():
        writer.add_tensor(name, values)
    save(writer)
    return path


def add_value(writer, key, value):
    kinds = {bool: Kind.BOOL, int: Kind.INT64, float: Kind.FLOAT32, str: Kind.STRING}
    if not isinstance(value, list):
        writer.add_key_value(key, value, kinds[type(value)])
    elif type(value[0]) in kinds:
        writer.add_key_value(key, value, Kind.ARRAY, kinds[type(value[0])])


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "m.gguf"


def test_the_file_that_is_damaged_below_is_sound(path):
    folder = open_checkpoint(str(write_model(path)), WorkerSettings()).tokenizer_folder
    assert tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode("ab").ids == [1, 5]


@st.composite
def typed_values(draw):
    """Arguments of the writer's `add_key_value`."""
    kind = draw(st.sampled_from([Kind.STRING, *NUMBERS]))
    some = st.lists(st.text(), min_size=1, max_size=4)
    if kind != Kind.STRING:
        some = arrays(NUMBERS[kind], st.integers(1, 4)).map(np.ndarray.tolist)
    values = draw(some)
    return (values, Kind.ARRAY, kind) if draw(st.booleans()) else (values[0], kind)


@cases(0.3)
@given(
    st.dictionaries(st.text(), typed_values(), max_size=5),
    st.lists(
        st.tuples(
            st.sampled_from(FLOAT_TYPES + QUANTIZED_TYPES), st.lists(st.integers(1, 3), max_size=3)
        ),
        max_size=3,
    ),
    st.sampled_from([8, 32, 4096]),
)
def test_a_header_is_read_as_the_gguf_package_reads_it(path, values, tensors, alignment):
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_custom_alignment(alignment)
    for key, arguments in values.items():
        writer.add_key_value(f"drawn.{key}", *arguments)
    for number, (name, rows) in enumerate(tensors):
        kind = gguf.GGMLQuantizationType[name]
        data = random.integers(1, 256, (*rows, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        writer.add_tensor(f"{number}.weight", data, raw_dtype=kind)
    save(writer)
    ours, theirs = open_gguf(path), gguf.GGUFReader(path)
    for key, field in theirs.fields.items():
        as_stored = np.float32 if field.types == [Kind.FLOAT32] else lambda value: value
        np.testing.assert_equal(as_stored(ours.get(key)), field.contents())
    for own, other in zip(ours.tensors.values(), theirs.tensors, strict=True):
        assert own[:3] == (other.name, other.tensor_type, tuple(other.shape[::-1]))
        assert ours.read(own.start, own.bytes).tobytes() == other.data.tobytes()


@cases(0.5)
@given(st.data())
def test_a_file_with_damaged_bytes_is_read_or_refused(path, data):
    sound = open_gguf(write_model(path))
    path.write_bytes(data.draw(spliced(path.read_bytes(), within=sound.header_bytes)))
    with refused_only_with(StartupError):
        open_checkpoint(str(path), WorkerSettings())


@cases(0.5)
@given(
    st.sampled_from(list(ARCHITECTURES)),
    edited(KEYS, KEYS | EXPERTS, KEYS | YARN, words=["nextn_predict_layers", "rope.scale_linear"]),
)
def test_a_file_with_wrong_keys_is_read_or_refused(path, architecture, keys):
    write_model(path, architecture, keys)
    with refused_only_with(StartupError):
        open_checkpoint(str(path), WorkerSettings())


@cases(0.5)
@given(edited(*(VOCABULARY | {"model": each} for each in ("gpt2", "llama", "gemma4"))))
def test_a_damaged_vocabulary_gives_a_tokenizer_that_loads_or_is_refused(path, vocabulary):
    write_model(path, vocabulary=vocabulary)
    with refused_only_with(StartupError):
        folder = open_checkpoint(str(path), WorkerSettings()).tokenizer_folder
        for file in folder.glob("tokenizer.json"):
            tokenizers.Tokenizer.from_file(str(file))


def rebuilt(path, **vocabulary):
    files = tokenizer_files(open_gguf(write_model(path, vocabulary=vocabulary)))
    return tokenizers.Tokenizer.from_str(files["tokenizer.json"])


TEXTS = st.lists(
    st.sampled_from(["the", "License", "ing", " ", "  ", "\n", "'s", "12"]) | st.text()
)
TEXTS = TEXTS.map("".join).filter(lambda text: "▁" not in text and "<" not in text)


@cases(0.2)
@given(TEXTS, TEXTS)
def test_a_byte_level_tokenizer_gives_the_ids_of_the_one_it_came_from(path, corpus, text):
    original = tokenizers.ByteLevelBPETokenizer()
    original.train_from_iterator([f"the {corpus}"], 300, min_frequency=1, show_progress=False)
    model = json.loads(original.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    ours = rebuilt(
        path, model="gpt2", pre="gpt-2", tokens=tokens, merges=[*map(" ".join, model["merges"])]
    )
    assert ours.encode(text + corpus).ids == original.encode(text + corpus).ids


@pytest.fixture(scope="module")
def both_sentencepieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    original, keys = train_sentencepiece(folder, vocab_size=600)
    return original, rebuilt(folder / "m.gguf", **keys)


@cases(1)
@given(TEXTS)
def test_a_sentencepiece_tokenizer_gives_that_librarys_ids(both_sentencepieces, text):
    original, ours = both_sentencepieces
    assert ours.encode(text).ids == original.encode(text, add_bos=True)


NAME_PARTS = st.sampled_from([*"/:.-~\0\n", "acme", "m", ".gguf", "Q4_K_M", "mmproj", "x" * 300])
NAMES = st.lists(NAME_PARTS | st.just("-00001-of-00002"), max_size=6).map("".join)


@cases(1)
@given(NAMES.map("acme{}".format), st.lists(NAMES.map("{}.gguf".format), max_size=4))
def test_any_name_picks_a_file_that_is_there_or_none(model, files):
    with refused_only_with(StartupError):
        assert read_choice(model)(files) in (None, *files)
