"""What a checkpoint says of its quantised weights, in the same terms whichever tool wrote it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    name: str  # for the log and for errors, such as "AWQ"
