"""Puts drafts into a step, and afterwards decides how many of them stand.

A draft is accepted only if it is the very token that the model chooses at that place, with the
noise, penalties and mask that plain decoding would have used there. So drafts decide how many
tokens a step yields, and never which.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.layout import ragged
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.distributed.group import Group
from gpu_worker.forward.cuda_graph import GraphCapture
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.models.model import ForwardOutput
from gpu_worker.platform.copies import Array, to_device
from gpu_worker.sampling.sampler import NO_TOKEN
from gpu_worker.speculation.drafter import NO_DRAFT, Drafter
from octavo_core.protocol.plan import Plan


@dataclass(frozen=True, slots=True, eq=False)
class Drafts:
    token_ids: Tensor  # [entries, the most asked for] int32, filled up with NO_DRAFT
    places: Array  # [entries]: how many of them the batch has room for


class Speculator:
    def __init__(self, request_table: RequestTable, drafter: Drafter | None, group: Group) -> None:
        """Only a replica's first rank has the drafter. The others get its drafts."""
        self.drafter = drafter
        # A CPU can see at no cost which drafts were made, and every place costs it arithmetic.
        # A GPU would have to be waited for, so it computes all the places that were asked for.
        self.trims = request_table.device.type == "cpu"
        self._request_table = request_table
        self._group = group

    def track(self, plan: Plan) -> None:
        if self.drafter:
            self.drafter.track(plan)

    def observe(self, inputs: StepInputs, output: ForwardOutput, accepted: Tensor | None) -> None:
        if self.drafter:
            self.drafter.observe(inputs, output, accepted)

    def capture(self, record: GraphCapture) -> None:
        if self.drafter:
            self.drafter.capture(record)

    def record(self, ops: NativeOps) -> None:
        if self.drafter:
            self.drafter.record(ops)

    def draft(self, plan: Plan, receive: Callable[[Tensor], None] | None) -> Drafts | None:
        """Write the plan's drafts into the request table, behind each row's next input."""
        if not plan.drafts.any():
            return None
        device = self._request_table.device
        shape = (len(plan.rows), int(plan.drafts.max()))
        token_ids = torch.full(shape, NO_DRAFT, dtype=torch.int32, device=device)
        if receive:
            receive(token_ids)
        else:
            if self.drafter:
                asking = np.flatnonzero(plan.drafts)
                [index] = to_device([asking], device)
                token_ids[index] = self.drafter.propose(plan.rows[asking], plan.drafts[asking])
            self._group.broadcast(token_ids)

        places = plan.drafts
        if self.trims:
            places = (token_ids != NO_DRAFT).sum(dim=1, dtype=torch.int32).numpy()
        if places.any():
            owners, columns = ragged(places)
            [index] = to_device([owners * shape[1] + columns], device)
            inputs = token_ids.view(-1)[index].clamp(min=0)  # an empty place holds any token
            self._request_table.write(plan.rows[owners], 1 + columns, inputs)
        return Drafts(token_ids, places)

    def verify(self, drafts: Drafts, inputs: StepInputs, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Move each row past its accepted drafts. Returns the proposed and accepted, by entry.

        `chosen` holds the model's token for every sample. The one behind the last accepted draft
        is already in the request table, so it is the row's next input.
        """
        columns = np.arange(drafts.token_ids.shape[1] + 1)
        host_samples = np.minimum(inputs.first_samples[:, None] + columns, len(chosen) - 1)
        rows, samples = to_device([inputs.rows, host_samples], chosen.device)
        tokens = chosen[samples]  # [entries, 1 + the most asked for]
        proposed = drafts.token_ids != NO_DRAFT
        # A step stops short of a sample that failed. If the request has not ended by then, its
        # next step fails there, as plain decoding would.
        agreed = proposed & (drafts.token_ids == tokens[:, :-1]) & (tokens[:, 1:] != NO_TOKEN)
        accepted = agreed.cumprod(dim=1).sum(dim=1, dtype=torch.int32)
        self._request_table.computed.index_add_(0, rows, accepted)
        return proposed.sum(dim=1, dtype=torch.int32), accepted
