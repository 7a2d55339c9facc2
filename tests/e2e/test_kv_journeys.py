"""KV that has been to host memory, to disk and to other workers gives an undisturbed run's bits."""

import signal
from functools import partial

import pytest

from tests.e2e.kv_fleet import SMALL, KVFleet, prompt_of
from tests.support.adapters import train_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_engine import MODEL

PROMPT = 200
MAX_COMPUTED = 40  # of a prompt whose KV was found: its last block, or from its last snapshot
KINDS = {
    "windows": ("gemma2", {}),
    "latent": ("deepseek_v3", {}),
    "recurrent": ("qwen3_5", {}),
    "fp8": ("llama", {"kv_cache_dtype": "fp8"}),
    "adapter": ("llama", {"enable_lora": True}),
    "tensor ranks": ("llama", {"tensor_parallel_size": 2}),
    "pipeline": ("qwen3_5", {"pipeline_parallel_size": 2}),
}


async def travel(fleet, stream_tokens, evicting):
    """One prompt goes every way that KV can. `evicting` is the tokens that push it off a device."""
    disk = {"kv_disk_path": fleet.cluster.folder / "kv", "kv_disk_size": 0.25}
    first = fleet.start(kv_offloading_size=0.125, **disk)
    prompt, found = prompt_of(0, PROMPT), PROMPT - MAX_COMPUTED
    async with fleet:
        expected = (await fleet.ask(prompt, stream_tokens)).bits
        for seed in range(1, 1 + evicting // PROMPT):
            await fleet.ask(prompt_of(seed, PROMPT), 1)
        from_host = await fleet.ask(prompt)
        assert from_host.bits == expected[:8]
        assert from_host.receipt.restored_tokens >= found

        await fleet.stop(first)
        first = await fleet.add(**disk)
        from_disk = await fleet.ask(prompt)
        assert from_disk.bits == expected[:8]
        assert from_disk.receipt.restored_tokens >= found

        await fleet.add()
        await fleet.registry_knows(from_disk.receipt.replica)
        turns = [await fleet.ask(prompt) for _ in range(2)]
        (pulled,) = [each for each in turns if each.receipt.replica != from_disk.receipt.replica]
        assert pulled.bits == expected[:8]
        assert pulled.receipt.transferred_tokens >= found

        next_in_turn = fleet.worker_of(turns[0].receipt.replica)
        drain = partial(next_in_turn.signal, signal.SIGTERM)
        moved = await fleet.ask(prompt, stream_tokens, after_first=drain, cache_salt="moved")
        assert moved.bits == expected
        assert moved.receipt.migrations == 1
        assert moved.receipt.transferred_tokens >= found

        await fleet.lose(next_in_turn)
        await fleet.add(role="prefill")
        split = await fleet.ask(prompt, cache_salt="split")
        assert split.bits == expected[:8]
        assert split.receipt.transferred_tokens >= found
        await fleet.nothing_is_held()


async def test_a_real_models_bits_survive_a_restore_a_pull_a_warm_drain_and_a_split(cluster):
    fleet = KVFleet(cluster, MODEL, num_gpu_blocks_override=18, max_model_len=288)
    await travel(fleet, stream_tokens=64, evicting=2 * PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
async def test_every_kind_of_cache_keeps_its_bits_on_the_same_journey(cluster, kind):
    family, options = KINDS[kind]
    model, name = write_checkpoint(cluster.folder / "model", family, **SMALL), ""
    if kind == "adapter":
        name, adapter = "tuned", train_adapter(model, cluster.folder / "adapter")
        options = options | {"lora_modules": f"{name}={adapter}"}
    fleet = KVFleet(
        cluster, model, name, num_gpu_blocks_override=160, max_model_len=1024, **options
    )
    await travel(fleet, stream_tokens=400, evicting=20 * PROMPT)
