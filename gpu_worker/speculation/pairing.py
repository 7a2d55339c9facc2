"""Opens a draft model, and refuses one whose tokens mean something else."""

from gpu_worker.checkpoint.checkpoint import Checkpoint, open_checkpoint
from gpu_worker.checkpoint.tokenizer_cache import cached_bundle
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer


def open_draft(name: str, settings: WorkerSettings, tokenizer: Tokenizer | None) -> Checkpoint:
    """Vocabularies may differ in their padding. Without tokenizers there is nothing to compare."""
    shared = WorkerSettings(load_format=settings.load_format, download_dir=settings.download_dir)
    draft = open_checkpoint(name, shared)
    bundle = cached_bundle(draft.folder)
    if tokenizer is not None and bundle:
        own = Tokenizer(bundle)
        if own.vocab_size != tokenizer.vocab_size or any(
            own.token_bytes(token) != tokenizer.token_bytes(token)
            for token in range(own.vocab_size)
        ):
            raise StartupError(
                f"{name} has another tokenizer than the model it would draft for, so choose "
                f"another --spec-model or use --spec-method ngram."
            )
    return draft
