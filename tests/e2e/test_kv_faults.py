"""Real workers whose peers, disks and registry fail: no request does, and no bit changes."""

import asyncio
import math
import resource
import signal
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
from redis import Redis

from tests.e2e.kv_fleet import SMALL, KVFleet, prompt_of
from tests.fleet.traffic import until
from tests.support.checkpoints import write_checkpoint
from tests.support.scraping import metric
from tests.support.services import free_port

pytestmark = pytest.mark.slow

PROMPT = prompt_of(0, 1000)
KV_BYTES = 12 << 20  # about as many as the prompt has
RELAY_HOST = "127.0.0.2"


@pytest.fixture
def fleet(cluster):
    model = write_checkpoint(cluster.folder / "model", head_dim=256, **SMALL)
    return KVFleet(cluster, model, num_gpu_blocks_override=64, max_model_len=1024)


@asynccontextmanager
async def relay(port, most_bytes=math.inf, strike=None):
    """Stands before a KV port, and strikes once so much has left it. Nothing more gets through.

    It gives a function for the bytes that have left.
    """

    passed, writers = 0, []

    async def carry(reader, writer, counts):
        nonlocal passed
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if passed < most_bytes:
                    writer.write(data)
                    if (passed := passed + counts * len(data)) >= most_bytes:
                        strike()
        writer.close()

    async def join(from_puller, to_puller):
        with suppress(OSError):
            from_holder, to_holder = await asyncio.open_connection("127.0.0.1", port)
            writers.extend([to_holder, to_puller])
            await asyncio.gather(
                carry(from_puller, to_holder, False), carry(from_holder, to_puller, True)
            )
        to_puller.close()

    server = await asyncio.start_server(join, RELAY_HOST, port)
    try:
        yield lambda: passed
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()
        await asyncio.sleep(0.1)


async def evict(fleet):
    for seed in (1, 2):
        await fleet.ask(prompt_of(seed, len(PROMPT)), 1)


@pytest.mark.parametrize("role", ["both", "prefill"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_peer_that_fails_in_mid_transfer_changes_no_bit(fleet, fault, role):
    port = free_port()
    holder = fleet.start(role=role, kv_port=port, kv_advertise_host=RELAY_HOST)
    async with fleet, relay(port, KV_BYTES // 2, lambda: holder.signal(fault)) as passed:
        first = await fleet.ask(PROMPT)
        await fleet.add()
        await fleet.registry_knows(first.receipt.replica)
        while (again := await fleet.ask(PROMPT)).receipt.replica == first.receipt.replica:
            pass
        assert again.bits == first.bits
        assert passed() >= KV_BYTES // 2
        assert again.receipt.transferred_tokens < 0.6 * len(PROMPT)
        ended = partial(metric, fleet.scheduler, "kv_loads_total", source="peer")
        assert ended(outcome="partial") + ended(outcome="failed") >= 1
        await fleet.nothing_is_held()


async def test_a_prefix_that_its_registered_holder_has_lost_is_computed(fleet):
    port = free_port()
    fleet.start(kv_port=port, kv_advertise_host=RELAY_HOST)
    async with fleet, relay(port) as passed:
        first = await fleet.ask(PROMPT)
        await fleet.registry_knows(first.receipt.replica)
        with Redis.from_url(fleet.redis_url) as redis:
            keys = redis.keys("octavo:p:*")
            await evict(fleet)
            await until(lambda: not redis.exists(*keys))
            await fleet.add()
            while (await fleet.ask([5], 1)).receipt.replica != first.receipt.replica:
                pass
            for key in keys:
                redis.sadd(key, first.receipt.replica)
        again = await fleet.ask(PROMPT)
        assert again.receipt.replica != first.receipt.replica
        assert again.bits == first.bits
        assert again.receipt.transferred_tokens == 0
        assert passed() > 0  # the holder was asked
        await fleet.nothing_is_held()


async def test_blocks_that_were_damaged_on_disk_are_counted_and_computed(fleet):
    disk = {"kv_disk_path": fleet.cluster.folder / "kv", "kv_disk_size": 0.125}
    worker = fleet.start(**disk)
    async with fleet:
        first = await fleet.ask(PROMPT)
        await fleet.stop(worker)
        files = filter(lambda path: path.is_file(), disk["kv_disk_path"].rglob("*"))
        with max(files, key=lambda path: path.stat().st_size).open("r+b") as blocks:
            blocks.seek(KV_BYTES // 2)
            blocks.write(b"damage")
        await fleet.add(**disk)
        again = await fleet.ask(PROMPT)
        assert again.bits == first.bits
        assert 0 < again.receipt.restored_tokens < 0.6 * len(PROMPT)
        await until(lambda: metric(fleet.scheduler, "kv_disk_damaged_blocks_total") == 1)
        await fleet.nothing_is_held()


async def test_a_disk_that_takes_no_more_fails_no_request(fleet):
    disk = {"kv_disk_path": fleet.cluster.folder / "kv", "kv_disk_size": 0.125}
    worker = fleet.start(kv_offloading_size=0.004, **disk)
    async with fleet:
        resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (KV_BYTES // 4,) * 2)
        first = await fleet.ask(PROMPT)
        await evict(fleet)
        await until(lambda: metric(fleet.scheduler, "kv_disk_fault") == 1)
        assert (await fleet.ask(PROMPT)).bits == first.bits
        await fleet.nothing_is_held()
        await fleet.stop(worker)
        assert worker.process.returncode == 0
