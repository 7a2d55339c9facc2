"""Finding a GGUF file, what is learnt from it, and what is refused."""

import math
import os
import shutil
import struct
from pathlib import Path

import gguf
import pytest
import torch

from gpu_worker.checkpoint.gguf import tokenizer_folder
from gpu_worker.checkpoint.gguf.choice import GGUFChoice, read_choice
from gpu_worker.distributed.group import Group
from gpu_worker.speculation.pairing import open_head
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import convert
from tests.support.logits import load, paged_logits, random_texts
from tests.support.opening import opened

FILES = ["README.md", "config.json", "mmproj-F16.gguf", "m-BF16.gguf", "m-f16.gguf"]
FILES += ["m-UD-Q4_K_XL.gguf", "m.Q4_K_M.gguf", "m-Q4_K_S.gguf", "imatrix_m.gguf"]
FILES += ["mtp-m-Q4_K_M.gguf", "drafts/eagle3-m-F16.gguf"]
FILES += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), intermediate_size=64)


@pytest.fixture
def write(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_folder, "cache_folder", lambda: tmp_path / "cache")
    return lambda keys=None, type="Q8_0", name="m.gguf": convert(
        folder, tmp_path / name, type, keys
    )


def refusal(model, **settings):
    with pytest.raises(StartupError) as caught:
        load(model, **settings)
    return str(caught.value)


def replace_bytes(path, old, new):
    assert path.read_bytes().count(old) == 1
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


@pytest.mark.parametrize(
    ("model", "file"),
    [
        ("acme/m:Q4_K_M", "m.Q4_K_M.gguf"),
        ("acme/m:q4_k_xl", "m-UD-Q4_K_XL.gguf"),
        ("acme/m:F16", "m-f16.gguf"),
        ("acme/m/m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_name_picks_one_file_of_a_repository(model, file):
    choice = read_choice(model)
    assert (choice.place, choice(FILES)) == ("acme/m", file)


@pytest.mark.parametrize(
    ("model", "sentence"),
    [
        (
            "acme/m",
            r"several GGUF files.* They are Q8_0/m-Q8_0-00001.*m-BF16.gguf, .*m.Q4_K_M.gguf\.$",
        ),
        ("acme/m:Q4_K", "has no Q4_K; its GGUF files are .*m-Q4_K_S.gguf"),
        ("acme/m/n.gguf", "has no n.gguf; its GGUF files are"),
        ("acme/m:Q8_0", "split GGUF model.*--merge"),
        ("/absent/folder/m.gguf", "There is no file"),
    ],
)
def test_a_name_that_picks_none_is_explained(model, sentence):
    with pytest.raises(StartupError, match=sentence):
        read_choice(model)(FILES)


def test_a_whole_file_goes_before_its_parts_but_not_before_another_type():
    files = ["m-Q8_0.gguf", *FILES[-2:]]
    assert GGUFChoice("m", tag="Q8_0")(files) == "m-Q8_0.gguf"
    with pytest.raises(StartupError, match="several"):
        GGUFChoice("m")(["m-Q4_0.gguf", *FILES[-2:]])


def test_safetensors_go_first_unless_gguf_is_asked_for():
    both = ["model.safetensors", "config.json", "m-Q8_0.gguf"]
    assert GGUFChoice("m")(both) is None
    assert GGUFChoice("m", tag="Q8_0")(both) == GGUFChoice("m", load_format="gguf")(both) == both[2]


def test_a_file_is_found_by_its_folder_its_type_or_its_first_bytes(write, tmp_path):
    path = write(name="m-Q8_0.gguf")
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.1}')  # some other model's
    alone = opened(tmp_path)
    assert (alone.weight_files, alone.sampling_defaults) == ((path,), {})
    other = write(type="Q4_0", name="m-Q4_0.gguf")
    assert opened(f"{tmp_path}:q4_0").weight_files == (other,)
    assert opened(other).fingerprint != alone.fingerprint
    assert opened(shutil.copy(path, tmp_path / "sha256-0123")).fingerprint == alone.fingerprint


def test_flags_apply_as_they_do_to_a_folder(write, folder):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    path = write(keys | {"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.eos_token_id": 7})
    assert "--tokenizer" in refusal(path)
    plain = opened(path, tokenizer=str(folder))
    assert (plain.tokenizer_folder, plain.eos_ids) == (folder, (7,))
    assert plain.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    flags = {"hf_overrides": {"rope_scaling": yarn}, "generation_config": "vllm"}
    longer = opened(path, tokenizer=str(folder), **flags)
    assert (longer.config.max_context, longer.sampling_defaults) == (1024, {})
    assert longer.fingerprint != plain.fingerprint
    dynamic = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    assert "not given GGUF files" in refusal(path, hf_overrides=dynamic)


def test_yarn_does_not_take_vllms_attn_factor_for_the_whole_factor(write):
    """As DeepSeek-R1-0528-Qwen3-8B has it. transformers and llama.cpp pass over it."""
    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    yarn = {f"llama.rope.scaling.{key}": value for key, value in yarn.items()}
    for given, used in ((0.878, 1 + 0.1 * math.log(4)), (1.0, 1.0)):
        config = opened(write(yarn | {"llama.rope.scaling.yarn_attn_factor": given})).config
        assert config.mixers[0].rope.attention_factor == pytest.approx(used)


def test_the_first_files_of_gemma_2_get_the_window_and_caps_that_they_lack(tmp_path):
    sizes = {"sliding_window": 4096, "final_logit_softcapping": 30.0}
    folder = write_checkpoint(tmp_path / "model", "gemma2", attn_logit_softcapping=50.0, **sizes)
    keys = ("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
    early = convert(folder, tmp_path / "early.gguf", keys={f"gemma2.{key}": None for key in keys})
    assert opened(early).config == opened(convert(folder, tmp_path / "m.gguf")).config


def test_a_file_of_floats_can_be_rounded_as_it_loads(write, folder):
    def logits(model, **settings):
        return paged_logits([load(model, **settings)], random_texts([5]))[0]

    rounded = logits(write(type="F32"), quantization="int8")
    assert torch.equal(rounded, logits(folder, quantization="int8"))
    assert not torch.equal(rounded, logits(folder))


@pytest.mark.parametrize(
    ("keys", "sentence"),
    [
        ({"general.type": "adapter"}, "of type 'adapter'"),
        ({"split.count": 3}, "one part of a split GGUF model"),
        ({"llama.pooling_type": 3}, "is an embedding model"),
        ({"llama.attention.causal": False}, "attends to later tokens"),
        ({"llama.context_length": None}, "lacks the key llama.context_length"),
        ({"llama.attention.head_count": "six", "llama.attention.key_length": None}, "malformed"),
        ({"llama.block_count": 2**31}, "2147483648 layers"),
        ({"llama.block_count": 2}, "holds blk.2."),
        ({"llama.block_count": 4}, "lacks the tensor that would be model.layers.3."),
        ({"llama.attention.head_count_kv": 3}, "attn_k.weight has 32 rows"),
        (
            {"llama.attention.key_length": 2**16, "llama.attention.head_count": 6 * 2**14},
            "6,442,450,944 rows",
        ),
        ({"llama.feed_forward_length": 96}, "blk.0.ffn_gate.weight gives"),
        ({"tokenizer.ggml.tokens": 5}, "malformed"),
        ({"llama.rope.scaling.type": "cubic"}, "'cubic' is not supported"),
    ],
)
def test_keys_that_cannot_be_served_are_refused_by_name(write, keys, sentence):
    assert sentence in refusal(write(keys))


def test_an_unknown_architecture_tensor_or_type_is_refused_by_name(write):
    name = struct.pack("<Q", 5)
    assert "architecture 'mamba'" in refusal(
        replace_bytes(write(), name + b"llama", name + b"mamba")
    )
    assert "holds blk.1.ffn_xy" in refusal(replace_bytes(write(), b"1.ffn_up", b"1.ffn_xy"))
    entry = b"output.weight" + struct.pack("<IQQ", 2, 96, 131)
    for number, sentence in ((20, "output.weight as IQ4_NL"), (99, "type 99"), (12, "be Q4_K")):
        path = replace_bytes(
            write(), entry + struct.pack("<I", 8), entry + struct.pack("<I", number)
        )
        assert sentence in refusal(path)


def test_a_file_that_is_cut_off_anywhere_is_refused(write):
    path = write({"tokenizer.ggml.tokens": list("abcdefgh")})
    whole, header = path.read_bytes(), int(gguf.GGUFReader(path).data_offset)
    for length in (*range(0, header, 13), len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:length])
        assert any(why in refusal(path) for why in ("cut off", "not a GGUF")), length
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    assert "unfinished download" in refusal(path)


@pytest.mark.parametrize("types", [(8,), (9, 0), (9, 8)], ids=["string", "bytes", "strings"])
def test_a_header_may_not_take_the_whole_of_a_large_file(tmp_path, types):
    path, value = tmp_path / "m.gguf", struct.pack(f"<{len(types)}IQ", *types, 2**29)
    path.write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value)
    os.truncate(path, 2**33)  # a hole, which takes no disk
    assert "over 256 MiB" in refusal(path)


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_no_head_is_read_from_one(write, method):
    path = str(write())
    settings = WorkerSettings(spec_method=method, spec_model=path)
    with pytest.raises(StartupError, match="GGUF"):
        open_head(path, opened(path), settings, Group.single())


def test_none_of_the_file_stays_mapped(write):
    model = load(path := write(type="BF16"))
    assert model.layers and str(path) not in Path("/proc/self/maps").read_text()
