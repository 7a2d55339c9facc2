"""An encoder's step on a CPU, recorded once and replayed in one native call.

Launching its kernels from Python takes about as long as a short query does.
"""

import torch
from torch import Tensor

from gpu_worker.kernels.encoder import Packing
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.recording import Buffers, Recording, RowCount
from gpu_worker.models.encoder import Encoder, EncoderBatch
from octavo_core.protocol.replica import ReplicaSpec


class EncoderReplay:
    def __init__(
        self, model: Encoder, launcher: Launcher, spec: ReplicaSpec, first_only: bool
    ) -> None:
        most_tokens = spec.max_num_batched_tokens
        most_texts = min(spec.max_num_seqs, most_tokens)
        self._tokens, self._texts = RowCount(most_tokens), RowCount(most_texts)
        self._rows = self._texts if first_only else self._tokens
        token_ids, places = torch.zeros(2, most_tokens, dtype=torch.int32)
        # The native kernels read none of the host's lengths.
        counting = torch.arange(most_texts + 1, dtype=torch.int32)
        packings = Packing(torch.zeros_like(counting), ()), Packing(counting, ())
        self._batch = batch = EncoderBatch(token_ids, places, *packings)

        self._recording = recording = Recording(launcher, Buffers())
        with recording.record(self._tokens):
            states = model.begin(batch)
        with recording.record(self._rows):
            self._hidden = model.finish(*states, batch, first_only)
        self._program = recording.program()

    def __call__(self, batch: EncoderBatch) -> Tensor:
        """As `Encoder.forward`. The next call overwrites the result."""
        own, starts = self._batch, batch.tokens.starts
        # A batch that is too large fails here, before any kernel could overrun its buffer.
        for target, source in (
            (own.token_ids, batch.token_ids),
            (own.places, batch.places),
            (own.tokens.starts, starts),
        ):
            target[: len(source)] = source
        self._tokens.now.value, self._texts.now.value = len(batch.token_ids), len(starts) - 1
        self._program()
        return self._hidden[: self._rows.now.value]
