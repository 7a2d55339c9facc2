import pytest

from octavo_core.errors import StartupError
from octavo_core.settings.parallel import ParallelSettings


def test_nodes_must_fit_the_ranks():
    assert (
        ParallelSettings(tensor_parallel_size=3, pipeline_parallel_size=2, nnodes=2).local_ranks
        == 3
    )
    with pytest.raises(StartupError, match="--nnodes 2 must divide"):
        ParallelSettings(tensor_parallel_size=3, nnodes=2)
    with pytest.raises(StartupError, match="--node-rank must be below"):
        ParallelSettings(tensor_parallel_size=2, nnodes=2, node_rank=2)


def test_the_master_address_must_name_one_machine():
    for address in ("10.0.0.1", "fd00::1", "localhost", "worker-0.octavo.default.svc."):
        ParallelSettings(master_addr=address)
    for address in ("", "0.0.0.0", "::", "a..b", "10.0.0.1:29500", "tcp://node"):
        with pytest.raises(StartupError, match="--master-addr must be one name"):
            ParallelSettings(master_addr=address)
