"""Flags that only `octavo serve` takes."""

from dataclasses import dataclass

from octavo_core.settings.flags import Settings, flag


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Settings):
    data_parallel_size: int = flag(1, "Independent replicas, each on its own devices.", least=1)
