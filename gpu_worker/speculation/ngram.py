"""N-gram drafts: find where the row's last few tokens came up before, and copy what followed.

It needs no model, and pays wherever the output repeats the prompt or itself: editing, extraction,
code. The search runs on the device, because the host has not yet seen the newest tokens.
"""

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.platform.copies import Array, to_device
from gpu_worker.speculation.drafter import Drafter


class NgramDrafter(Drafter):
    in_step = True

    def __init__(self, request_table: RequestTable) -> None:
        self._request_table = request_table

    def propose(self, rows: Array, wanted: Array) -> None:
        table = self._request_table
        table.flush()
        table.ops.draft_ngrams(table.tensors, *to_device([rows, wanted], table.device))
