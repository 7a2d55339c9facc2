"""Flags that only `octavo serve` takes."""

from dataclasses import dataclass

from octavo_core.errors import StartupError
from octavo_core.settings.flags import Settings, flag


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Settings):
    data_parallel_size: int = flag(1, "Independent replicas, each on its own devices.", least=1)
    prefill_replicas: int = flag(
        0, "Of those, how many start with --role prefill. The others then decode.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prefill_replicas >= self.data_parallel_size:
            raise StartupError(
                f"--prefill-replicas {self.prefill_replicas} leaves no replica to decode; "
                f"raise --data-parallel-size above {self.prefill_replicas}."
            )
