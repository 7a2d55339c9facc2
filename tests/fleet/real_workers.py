"""Real workers that cost little: one thread each, on a small random model with a tokenizer."""

from gpu_worker.checkpoint.hub import fetch_tokenizer
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_engine import MODEL, VOCAB_SIZE

WORKER = {"device": "cpu", "num_gpu_blocks_override": 512, "env": {"OMP_NUM_THREADS": "1"}}


def small_model(cluster):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE}
    return write_checkpoint(cluster.folder / "model", tokenizer=fetch_tokenizer(MODEL), **sizes)
