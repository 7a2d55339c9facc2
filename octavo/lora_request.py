"""How a call of `LLM` names a LoRA adapter, as vLLM's users write it."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """An adapter is read at the first use of its name, id and path, and kept for later calls."""

    lora_name: str
    lora_int_id: int
    lora_path: str | Path  # a folder, or OWNER/REPO[@REVISION] on the hub
    base_model_name: str | None = None  # only a label
    load_inplace: bool = False  # read the files again, as after more training

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str | Path:
        return self.lora_path
