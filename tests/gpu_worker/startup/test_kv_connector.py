"""Which runners get a connector, how large its tiers are, and the sizes that are refused."""

from contextlib import closing
from functools import partial

import pytest

from gpu_worker.distributed.group import Group
from gpu_worker.startup import kv_connector
from gpu_worker.startup.builder import load_runner
from octavo_core.errors import StartupError
from octavo_core.protocol.kv_transfer import Role
from octavo_core.runtime.cgroup import available_memory
from octavo_core.settings.peers import PeerSettings
from octavo_core.settings.worker import WorkerSettings
from tests.support.driving import load


def test_a_runner_with_neither_peers_nor_a_tier_has_no_connector(tiny_runner):
    assert (tiny_runner.spec.kv, tiny_runner.kv_connector) == (None, None)


def test_the_spec_gives_the_address_the_role_and_the_room(tiny_folder):
    settings = WorkerSettings(
        device="cpu", kernel_check="off", role="prefill", kv_offloading_size=0.125
    )
    with closing(load_runner(str(tiny_folder), settings, Group.single(), PeerSettings())) as runner:
        kv = runner.spec.kv
        assert kv.block_bytes == runner.model_forward.pool.blocks.shape[1]
    assert kv.addresses[0].startswith("127.0.0.1:")
    assert (kv.host_blocks, runner.spec.role) == (2**27 // kv.block_bytes, Role.PREFILL)


@pytest.mark.parametrize(
    ("size", "words"),
    [(1e-9, "1e-09 holds no prefix"), (2**20, r"takes 1048576\.00 GiB on this machine")],
)
def test_a_host_tier_that_is_too_small_or_beyond_the_machine_is_refused(tiny_folder, size, words):
    with pytest.raises(StartupError, match=f"--kv-offloading-size {words}"):
        load(tiny_folder, kv_offloading_size=size)


def test_the_tier_and_the_unused_pool_must_fit_the_cgroups_limit(
    tiny_folder, tiny_runner, tmp_path, monkeypatch
):
    files = {"cgroup": "0::/", "memory.max": 2**28, "memory.current": 0, "memory.stat": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(str(text))
    limited = partial(available_memory, tmp_path, tmp_path / "cgroup")
    monkeypatch.setattr(kv_connector, "available_memory", limited)
    load(tiny_folder, kv_offloading_size=0.2).close()
    blocks = 2**27 // tiny_runner.model_forward.pool.blocks.shape[1]
    with pytest.raises(StartupError, match=r"takes 0\.20 GiB .* has 0\.1[23] GiB to spare"):
        load(tiny_folder, kv_offloading_size=0.2, num_gpu_blocks_override=blocks)
    with pytest.raises(StartupError, match="The buffer of --kv-disk-path takes"):
        load(tiny_folder, kv_disk_path=str(tmp_path / "kv"), num_gpu_blocks_override=blocks)
