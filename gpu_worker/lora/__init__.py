"""LoRA adapters: reading those that peft saves, and serving many of them on one model."""
