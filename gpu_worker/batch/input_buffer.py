"""All that the host tells the device for a plan, in one buffer at a fixed address.

The host fills a copy of its own and uploads that in one piece. Every graph and every native replay
reads the same buffer, and the later steps of a plan read it again.
"""

import numpy as np
import torch

from gpu_worker.kernels.step import Requests, Samples, Writes
from gpu_worker.platform.copies import ALIGNMENT, Array, Upload, packed_zeros

MAX_WRITES = 2**16  # words of the request table that one upload can change


class InputBuffer:
    def __init__(self, requests: int, samples: int, device: torch.device) -> None:
        line = ALIGNMENT // 4
        shapes: list[Array] = [
            np.empty((len(Requests._fields), (requests // line + 1) * line), np.int32),
            np.empty((len(Samples._fields), (samples // line + 1) * line), np.int32),
            np.empty(1, np.int32),
            np.empty((MAX_WRITES, 2), np.int64),  # last, so that only those in use are copied
        ]
        memory, (self._requests, self._samples, *writes) = packed_zeros(shapes, device)
        self.writes = Writes(*writes)
        host, staged = packed_zeros(shapes, torch.device("cpu"))
        self._host_requests, self._host_samples, self._length, self._pairs = (
            each.numpy() for each in staged
        )
        self._upload = Upload(host.numpy(), memory)
        self._fixed_bytes = len(host) - self._pairs.nbytes
        self.queued = 0  # writes that wait for the next upload

    def requests(self, count: int) -> Requests:
        rows, offsets, drafts, starts = self._requests
        return Requests(rows[:count], offsets[:count], drafts[:count], starts[: count + 1])

    def samples(self, count: int) -> Samples:
        return Samples(*self._samples[:, :count])

    def stage(self, requests: Array, samples: Array) -> None:
        """Each has a line for each field of its tuple."""
        self._host_requests[:, : requests.shape[1]] = requests
        self._host_samples[:, : samples.shape[1]] = samples

    def queue(self, indices: Array, words: Array) -> None:
        pairs = self._pairs[self.queued : self.queued + len(words)]
        pairs[:, 0], pairs[:, 1] = indices, words
        self.queued += len(words)

    def upload(self) -> None:
        """`apply_writes` must run before the next upload."""
        self._length[0] = self.queued
        self._upload(self._fixed_bytes + self.queued * self._pairs.strides[0])
        self.queued = 0
