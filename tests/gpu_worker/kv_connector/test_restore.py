"""Real models with tiers. After a restore, every logprob has the bits of an undisturbed run."""

import subprocess
import sys
from contextlib import closing
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.cpu.ops import TorchOps
from gpu_worker.kernels.select import Backends
from gpu_worker.startup import kv_connector, parts
from gpu_worker.startup.builder import load_runner
from octavo import LLM, LoRARequest, SamplingParams
from octavo_core.errors import StartupError
from octavo_core.protocol.kv_transfer import Role
from octavo_core.settings.peers import PeerSettings
from octavo_core.settings.worker import WorkerSettings
from tests.support.adapters import train_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.draft_heads import write_eagle3, write_with_mtp
from tests.support.driving import FixedDrafts, load, random_prompts

SETTINGS = {"device": "cpu", "dtype": "float32", "kernel_check": "off", "block_size": 4}
SETTINGS |= {"num_gpu_blocks_override": 40, "max_num_seqs": 4, "max_model_len": 100}
PARAMS = SamplingParams(max_tokens=6, temperature=0, logprobs=5, ignore_eos=True)
HOST = {"kv_offloading_size": 0.125}


def plain(family, **settings):
    return lambda folder: (write_checkpoint(folder, family), settings)


def split_blocks(folder):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4}
    return write_checkpoint(folder, "gemma4", **sizes), {}


def with_draft_model(folder):
    write_checkpoint(folder)
    return folder, {"spec_model": str(folder), "spec_quantization": "none"}


def with_eagle3(folder):
    head = write_eagle3(folder / "head")
    return write_checkpoint(folder / "model"), {"spec_method": "eagle3", "spec_model": str(head)}


def with_mtp(folder):
    return write_with_mtp(folder, "deepseek_v3", num_nextn_predict_layers=1), {"spec_method": "mtp"}


RECURRENT = partial(plain, "qwen3_5", num_gpu_blocks_override=600)
KINDS = {
    "full": plain("llama"),
    "windows": plain("gemma3"),
    "recurrent": RECURRENT(),
    "recurrent with drafts": RECURRENT(spec_method="ngram"),
    "shared layers": plain("gemma4_text"),
    "split blocks": split_blocks,
    "latent": plain("deepseek_v3"),
    "fp8": plain("llama", kv_cache_dtype="fp8"),
    "draft model": with_draft_model,
    "eagle3": with_eagle3,
    "mtp": with_mtp,
}
QUICK = ("windows", "recurrent with drafts")


@pytest.fixture(
    scope="module",
    params=[pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in KINDS],
)
def start(request, tmp_path_factory):
    folder, settings = KINDS[request.param](tmp_path_factory.mktemp("model"))
    return lambda **more: LLM(str(folder), **SETTINGS | settings | more)


def runner_of(llm):
    return llm._loop._engine


def generate(llm, prompts, **options):
    """Returns the cached tokens of each, and what it made."""
    results = llm.generate(prompts, PARAMS, use_tqdm=False, **options)
    made = [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in results]
    return [each.num_cached_tokens for each in results], made


def always_load(llm):
    """These models may compute faster than they load. A tier that is never measured wins."""
    llm._loop._planner.loader.rates.loaded = lambda *_: None
    return llm


def flush_pool(llm, prompt):
    """Other prompts run until the pool has nothing of this one."""
    directory = runner_of(llm).kv_connector.store.directory
    keys = [entry.key for entry in directory.inventory()]
    for seed in range(1, 100):
        generate(llm, random_prompts([90], seed=seed + prompt[0]))
        if not any(directory.has(keys)):
            return
    raise AssertionError("the pool never filled")


def test_a_prefix_comes_back_from_host_memory_and_after_a_restart_from_disk(start, tmp_path):
    prompts = random_prompts([75])
    with always_load(start(**HOST, kv_disk_path=str(tmp_path))) as llm:
        _, cold = generate(llm, prompts)
        [hit], _ = generate(llm, prompts)
        assert hit >= 64
        flush_pool(llm, *prompts)
        assert generate(llm, prompts) == ([hit], cold)
    with always_load(start(kv_disk_path=str(tmp_path))) as llm:
        assert generate(llm, prompts) == ([hit], cold)
        llm.reset_prefix_cache()
        assert generate(llm, prompts) == ([0], cold)


def test_an_entry_holds_nothing_of_what_its_blocks_held_before(start):
    found = []
    for leftover in (0x11, 0x22):
        with start(**HOST) as llm:
            pool, store = runner_of(llm).model_forward.pool, runner_of(llm).kv_connector.store
            pool.blocks.numpy()[:] = leftover
            generate(llm, random_prompts([40], seed=leftover))  # and so do the slots of state
            earlier = {entry.key for entry in store.directory.inventory()}
            generate(llm, random_prompts([75]))
            keys = sorted({entry.key for entry in store.directory.inventory()} - earlier)
            buffers = [np.empty(store.shape.bytes_of(key.group), np.uint8) for key in keys]
            assert all(store.read(keys, buffers))
            found.append(dict(zip(keys, buffers, strict=True)))
    shared = found[0].keys() & found[1].keys()
    assert {key.group for key in shared} == set(store.shape.all_groups)
    assert [key.group for key in shared if (found[0][key] != found[1][key]).any()] == []


@pytest.mark.slow
def test_many_prompts_in_a_tight_pool_and_tight_tiers_never_mix(start, tmp_path):
    """Each turn adds a marker of its own to each chat."""
    chats = random_prompts([50 + i for i in range(12)])
    turns = [[[*chat, *[i] * 9 * turn] for i, chat in enumerate(chats)] for turn in range(3)]
    with start() as llm:
        expected = [generate(llm, prompts)[1] for prompts in turns]
        size = 3 * runner_of(llm).model_forward.pool.blocks.nbytes / 2**30
    with always_load(start(kv_offloading_size=size, kv_disk_path=str(tmp_path))) as llm:
        hits, made = zip(*(generate(llm, prompts) for prompts in turns), strict=True)
    assert list(made) == expected
    assert sum(map(bool, hits[2])) > 8  # more than the pool holds


def test_an_adapters_prefix_comes_back_to_it_alone(tiny_folder, tmp_path):
    prompts = random_prompts([75])
    adapter = LoRARequest("a", 1, str(train_adapter(tiny_folder, tmp_path)))
    with always_load(LLM(str(tiny_folder), **SETTINGS | HOST, enable_lora=True)) as llm:
        _, cold = generate(llm, prompts, lora_request=adapter)
        flush_pool(llm, *prompts)
        hits, base = generate(llm, prompts)
        assert hits == [0]
        assert base != cold
        assert generate(llm, prompts, lora_request=adapter) == ([72], cold)


def test_a_draft_model_computes_its_own_kv_for_loaded_blocks(tiny_folder):
    """It is the model itself, so it is never wrong unless it reads another prompt's KV."""
    prompts, drafting = random_prompts([75]), {"spec_model": str(tiny_folder)}
    with LLM(str(tiny_folder), **SETTINGS | HOST | drafting, spec_quantization="none") as llm:
        always_load(llm)._loop._planner._drafting = policy = Mock(wraps=FixedDrafts([2]))
        generate(llm, prompts)
        flush_pool(llm, *prompts)
        policy.reset_mock()
        assert generate(llm, prompts)[0] == [72]
    results = [call.args[2] for call in policy.observe.call_args_list]
    drafting = [(each.drafted[0], each.counts[0]) for each in results if each.drafted.any()]
    assert drafting
    assert all(tokens == drafts + 1 for drafts, tokens in drafting)


@pytest.mark.slow
def test_a_program_that_never_closes_its_llm_still_saves_to_disk(tiny_folder, tmp_path):
    settings, prompts = SETTINGS | {"kv_disk_path": str(tmp_path)}, random_prompts([75])
    program = f"import octavo; llm = octavo.LLM({str(tiny_folder)!r}, **{settings}); "
    program += f"llm.generate({prompts}, octavo.SamplingParams(max_tokens=1))"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert b"Traceback" not in ended.stderr
    with LLM(str(tiny_folder), **settings) as llm:
        assert generate(llm, prompts)[0] == [72]


def served(folder, **settings):
    worker = WorkerSettings(**SETTINGS | settings)
    with closing(load_runner(str(folder), worker, Group.single(), PeerSettings())) as runner:
        return runner.spec


@pytest.mark.slow
def test_the_layout_differs_with_all_that_changes_the_bytes_and_nothing_else(
    tiny_folder, tmp_path, monkeypatch
):
    usual = served(tiny_folder)
    assert usual.kv.addresses[0].startswith("127.0.0.1:")
    alike = {"num_gpu_blocks_override": 50, "role": "prefill", "spec_model": str(tiny_folder)}
    other = served(tiny_folder, **alike | HOST)
    assert (other.kv.layout, other.role) == (usual.kv.layout, Role.PREFILL)
    assert other.kv.host_blocks == 2**27 // usual.kv.block_bytes
    heads = [write_eagle3(tmp_path / name, embedding=name == "a") for name in "ab"]
    unlike = [{"block_size": 8}, {"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8"}]
    unlike += [{"spec_method": "eagle3", "spec_model": str(head)} for head in heads]
    specs = [usual, *(served(tiny_folder, **each) for each in unlike)]
    specs.append(served(write_checkpoint(tmp_path / "other", seed=1)))
    monkeypatch.setattr(parts, "find_backends", lambda *_: Backends((TorchOps(),)))
    specs.append(served(tiny_folder))
    assert specs[-1].model.identity == usual.model.identity
    assert len({each.kv.layout for each in specs}) == len(specs)


def test_a_host_tier_that_cannot_work_is_refused_by_name(tiny_folder, tiny_runner, monkeypatch):
    assert (tiny_runner.spec.kv, tiny_runner.kv_connector) == (None, None)
    with pytest.raises(StartupError, match="--kv-offloading-size 1e-09 holds no prefix"):
        load(tiny_folder, kv_offloading_size=1e-9)
    monkeypatch.setattr(kv_connector, "available_memory", lambda: 2**30)
    with pytest.raises(StartupError, match=r"--kv-offloading-size takes 2\.00 GiB on this machine"):
        load(tiny_folder, kv_offloading_size=2)
