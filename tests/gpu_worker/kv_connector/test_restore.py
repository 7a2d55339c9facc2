"""Real models with tiers. After a restore, every logprob has the bits of an undisturbed run."""

import gc
import subprocess
import sys
import threading
import weakref
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from octavo import LLM, LoRARequest, SamplingParams
from tests.support.adapters import train_adapter
from tests.support.checkpoints import edit_weights, write_checkpoint
from tests.support.draft_heads import write_eagle3, write_with_mtp
from tests.support.driving import FixedDrafts, random_prompts
from tests.support.kv_ranks import eventually
from tests.support.marks import each_device, slow_except

SETTINGS = {"device": "cpu", "dtype": "float32", "kernel_check": "off", "block_size": 4}
SETTINGS |= {"num_gpu_blocks_override": 40, "max_num_seqs": 4, "max_model_len": 100}
PARAMS = SamplingParams(max_tokens=6, temperature=0, logprobs=5, ignore_eos=True)
HOST = {"kv_offloading_size": 0.125}


def plain(family, **settings):
    return lambda folder: (write_checkpoint(folder, family), settings)


def split_blocks(folder):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4}
    return write_checkpoint(folder, "gemma4", **sizes), {}


def with_kv_scales(folder):
    scales = {"k_scale": 0.02, "v_scale": 0.05}
    stored = {f"model.layers.0.self_attn.{name}": torch.tensor(x) for name, x in scales.items()}
    edit_weights(write_checkpoint(folder), add=stored)
    return folder, {"kv_cache_dtype": "fp8"}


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
    "recurrent with drafts": RECURRENT(spec_method="ngram", spec_tokens=15),
    "shared layers": plain("gemma4_text"),
    "split blocks": split_blocks,
    "latent": plain("deepseek_v3"),
    "fp8 with scales": with_kv_scales,
    "latent fp8": plain("deepseek_v3", kv_cache_dtype="fp8"),
    "bfloat16": plain("llama", dtype="bfloat16"),
    "draft model": with_draft_model,
    "eagle3": with_eagle3,
    "mtp": with_mtp,
}
QUICK = ("windows", "recurrent with drafts")


@pytest.fixture(scope="module", params=slow_except(QUICK, KINDS))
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


def offered(llm):
    """The bytes of each entry in the pool, as a peer or the disk would get them."""
    store = runner_of(llm).kv_connector.store
    keys = [entry.key for entry in store.directory.inventory()]
    buffers = [np.empty(store.shape.bytes_of(key.group), np.uint8) for key in keys]
    assert all(store.read(keys, buffers))
    return {key: buffer.tobytes() for key, buffer in zip(keys, buffers, strict=True)}


def test_an_entry_holds_nothing_of_what_its_blocks_held_before(start):
    """The short prompt's snapshot comes before a slot's ring of recent tokens has been filled."""
    found = []
    for leftover in (0x11, 0x22):
        with start(**HOST) as llm:
            llm._loop._planner._drafting = FixedDrafts([0])
            pool = runner_of(llm).model_forward.pool
            pool.blocks.numpy()[:] = pool.slots.numpy()[:] = leftover
            generate(llm, random_prompts([75, 22]))
            found.append(offered(llm))
            groups = runner_of(llm).kv_connector.store.shape.all_groups
    assert {key.group for key in found[0]} == set(groups)
    assert [key for key in found[0] if found[0][key] != found[1][key]] == []


def test_an_entry_is_whole_from_the_moment_that_it_is_offered(start):
    """A peer may pull it at once, so no later step, nor a draft, may write to it."""
    with start(**HOST) as llm:
        connector, first, changed = runner_of(llm).kv_connector, {}, set()
        llm._loop._planner._drafting = FixedDrafts([min(2, runner_of(llm).spec.spec_tokens)])
        after_launch = connector.after_launch

        def compare(plan):
            after_launch(plan)
            changed.update(k for k, now in offered(llm).items() if first.setdefault(k, now) != now)

        connector.after_launch = compare
        params = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
        for _ in range(2):
            llm.generate([[5, 6, 7, 8] * 6], params, use_tqdm=False)
    assert len(first) > 6  # some of the output
    assert not changed


@each_device
def test_a_restore_brings_back_every_byte(start, device):
    """That includes a draft head's KV, which no output shows."""
    prompts = random_prompts([75])
    with always_load(start(**HOST, device=device)) as llm:
        generate(llm, prompts)
        before = offered(llm)
        flush_pool(llm, *prompts)
        assert generate(llm, prompts)[0] >= [64]
        after = offered(llm)
    assert len(restored := before.keys() & after.keys()) >= 16
    assert [key for key in restored if before[key] != after[key]] == []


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


def test_closing_frees_the_pool_and_the_tier_and_ends_their_threads(tiny_folder, tmp_path):
    before = set(threading.enumerate())
    with LLM(str(tiny_folder), **SETTINGS | HOST, kv_disk_path=str(tmp_path)) as llm:
        generate(llm, prompts := random_prompts([75]))
        flush_pool(llm, *prompts)
        connector = runner_of(llm).kv_connector
        memory = [weakref.ref(connector._memory._pool), weakref.ref(connector.store.host._slots)]
        del connector
        gc.disable()
    try:
        eventually(lambda: set(threading.enumerate()) <= before)
        assert [each() is None for each in memory] == [True, True]
    finally:
        gc.enable()
