"""What a worker's start does for LoRA."""

import logging

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.config import DecoderConfig
from gpu_worker.distributed.group import Group
from gpu_worker.lora.slots import LoRASlots
from gpu_worker.startup.stored_base import stored_base
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)


def lora_rank(settings: WorkerSettings, checkpoint: Checkpoint) -> int:
    """The highest that an adapter may have, or 0 if the worker serves none."""
    if not settings.enable_lora:
        return 0
    if not isinstance(checkpoint.config, DecoderConfig):
        raise StartupError(
            f"{checkpoint.config.model_type} runs through transformers' code, which takes no "
            f"adapters here; drop --enable-lora, or merge the adapter into its base with peft."
        )
    return settings.max_lora_rank


def allocate_slots(
    lora: LoRASlots, settings: WorkerSettings, checkpoint: Checkpoint, group: Group, budget: int
) -> None:
    # A graph has room for every row with all its drafts, whatever the budget.
    most_tokens = max(budget, settings.max_num_seqs * (1 + settings.max_drafts))
    lora.allocate(group, most_tokens, stored_base(checkpoint))
    logger.info(
        "%d slots for LoRA adapters of up to rank %d take %.0f MiB.",
        lora.count,
        settings.max_lora_rank,
        lora.nbytes / 2**20,
    )
