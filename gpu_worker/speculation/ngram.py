"""N-gram drafts: find where the row's last few tokens came up before, and copy what followed.

It needs no model, and pays wherever the output repeats the prompt or itself: editing, extraction,
code. The search runs on the device, because the host has not yet seen the newest tokens.
"""

import torch
from torch import Tensor

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.platform.copies import Array, to_device
from gpu_worker.speculation.drafter import NO_DRAFT, Drafter

SHORTEST_MATCH = 2
LONGEST_MATCH = 6
LOOK_BACK = 32_768  # tokens


class NgramDrafter(Drafter):
    def __init__(self, request_table: RequestTable) -> None:
        self._request_table = request_table

    def propose(self, rows: Array, wanted: Array) -> Tensor:
        request_table = self._request_table
        device_rows, limits = to_device([rows, wanted], request_table.device)
        reach = min(request_table.longest(rows, 1), LOOK_BACK)
        back = torch.arange(reach + LONGEST_MATCH, dtype=torch.int32, device=request_table.device)
        # recent[:, d] is the token d places before the newest, or NO_DRAFT before the first.
        positions = request_table.computed[device_rows, None] - back
        recent = request_table.tokens[device_rows[:, None], positions.clamp(min=0)]
        recent = torch.where(positions < 0, NO_DRAFT, recent)

        # The longest match wins and, since `max` returns the first, then the nearest.
        ends = recent[:, 1:].unfold(1, LONGEST_MATCH, 1)  # [rows, reach, LONGEST_MATCH]
        agree = ends == recent[:, None, :LONGEST_MATCH]
        lengths = agree.cumprod(dim=2, dtype=torch.uint8).sum(dim=2, dtype=torch.uint8)
        length, index = lengths.max(dim=1, keepdim=True)
        distance = index + 1

        # A copy that reaches the newest token goes round again, as a repeating text would.
        ahead = torch.arange(int(wanted.max()), device=request_table.device)
        drafts = recent.gather(1, index - ahead % distance)
        # A short match is weak evidence, so it earns a short draft.
        earned = (length >= LONGEST_MATCH) | ((length >= SHORTEST_MATCH) & (ahead < length - 1))
        return torch.where(earned & (ahead < limits[:, None]), drafts, NO_DRAFT)
