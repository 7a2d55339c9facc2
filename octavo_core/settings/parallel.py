"""Flags that spread one replica over several ranks."""

import re
from dataclasses import dataclass

from octavo_core.errors import StartupError
from octavo_core.settings.flags import Settings, flag

HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[\da-fA-F]*(:[\da-fA-F]*){2,7}", re.ASCII)
WILDCARDS = ("0.0.0.0", "::")


@dataclass(frozen=True, kw_only=True)
class ParallelSettings(Settings):
    tensor_parallel_size: int = flag(1, "Ranks that share each layer.", least=1)
    pipeline_parallel_size: int = flag(1, "Stages that the layers are split into.", least=1)
    enable_expert_parallel: bool = flag(
        False, "Give the ranks that share a layer whole experts, not a slice of each."
    )
    data_parallel_attention_size: int = flag(
        1,
        "Attention ranks of a mixture of experts: each serves its own requests and holds some of "
        "the experts. The limits on rows, tokens and blocks apply to each.",
        least=1,
    )
    nnodes: int = flag(1, "Machines that the replica spans.", least=1)
    node_rank: int = flag(0, "This machine's number among them.", least=0)
    master_addr: str = flag("127.0.0.1", "Address of node 0.")
    master_port: int | None = flag(
        None, "Port at which ranks meet; 29500 across nodes, any on one.", least=1, most=65535
    )
    rank_timeout: float = flag(
        5.0, "Seconds of silence after which a rank counts as frozen.", least=1, most=86400
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ranks % self.nnodes:
            raise StartupError(
                f"--nnodes {self.nnodes} must divide the number of ranks, which is "
                f"--tensor-parallel-size times --pipeline-parallel-size times "
                f"--data-parallel-attention-size: {self.ranks}."
            )
        if not HOST.fullmatch(self.master_addr) or self.master_addr in WILDCARDS:
            raise StartupError(
                f"--master-addr must be one name or IP address of node 0, not {self.master_addr!r}."
            )
        if self.node_rank >= self.nnodes:
            raise StartupError(
                f"--node-rank must be below --nnodes, {self.nnodes}, not {self.node_rank}."
            )

    @property
    def ranks(self) -> int:
        return self.stage_ranks * self.pipeline_parallel_size

    @property
    def stage_ranks(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_attention_size

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.nnodes
