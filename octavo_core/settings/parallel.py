"""Flags that spread one replica over several ranks."""

from dataclasses import dataclass

from octavo_core.settings.flags import Settings, flag


@dataclass(frozen=True, kw_only=True)
class ParallelSettings(Settings):
    tensor_parallel_size: int = flag(1, "Ranks that share each layer.", least=1)
    pipeline_parallel_size: int = flag(1, "Stages that the layers are split into.", least=1)
    enable_expert_parallel: bool = flag(False, "Place whole experts on ranks.")
    nnodes: int = flag(1, "Machines that the replica spans.", least=1)
    node_rank: int = flag(0, "This machine's number among them.", least=0)
    master_addr: str = flag("127.0.0.1", "Address of node 0.")
    master_port: int | None = flag(
        None, "Port at which ranks meet; 29500 across nodes, any on one.", least=1, most=65535
    )

    @property
    def local_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size // self.nnodes
