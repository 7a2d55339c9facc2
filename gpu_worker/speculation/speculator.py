"""Puts drafts into the request table. The step's `choose` kernel decides how many of them stand.

A draft is accepted only if it is the very token that the model chooses at that place, with the
noise, penalties and mask that plain decoding would have used there. So drafts decide how many
tokens a step yields, and never which.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.dp_metadata import DPMetadata
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.distributed.group import Group, Receive
from gpu_worker.forward.cuda_graph import GraphCapture
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.models.model import ForwardOutput
from gpu_worker.platform.copies import Array, to_device
from gpu_worker.speculation.drafter import Drafter
from octavo_core.protocol.plan import Plan


@dataclass(frozen=True, slots=True, eq=False)
class Drafts:
    places: Array  # [entries]: how many of them the batch has room for
    shared: Tensor | None = None  # what the next stage needs of them


class Speculator:
    def __init__(self, request_table: RequestTable, drafter: Drafter | None, group: Group) -> None:
        """Unless it is `in_step` or `on_last_stage`, only the first of a request's ranks has it."""
        self.drafter = drafter
        # A CPU can see at no cost which drafts were made, and every place costs it arithmetic.
        # A GPU would have to be waited for, so it computes all the places that were asked for.
        self.trims = request_table.device.type == "cpu"
        self._request_table = request_table
        self._group = group
        self.aux_layers = drafter.aux_layers if drafter else ()
        self._on_last_stage = drafter is not None and drafter.on_last_stage

    def track(self, plan: Plan) -> None:
        if self.drafter:
            self.drafter.track(plan)

    def observe(self, inputs: StepInputs, output: ForwardOutput) -> None:
        if self.drafter:
            self.drafter.observe(inputs, output)

    def capture(self, record: GraphCapture) -> None:
        if self.drafter:
            self.drafter.capture(record)

    def record(self, launcher: Launcher) -> None:
        if self.drafter:
            self.drafter.record(launcher)

    def draft(
        self, plan: Plan, receive: Receive | None, masked: bool, dp: DPMetadata | None = None
    ) -> Drafts | None:
        """None if the step will make them itself. If `masked`, a grammar must see them first."""
        in_step = self.drafter is not None and self.drafter.in_step
        if in_step and not self.trims and not masked:
            return None
        table, asking, shared = self._request_table, np.flatnonzero(plan.drafts), None
        rows, wanted = plan.rows[asking], plan.drafts[asking]
        if self.drafter:
            self.drafter.propose_among(dp, rows, wanted)
        if not len(rows):  # only other attention ranks draft
            return None
        group = self._group
        if not in_step and group.pp_size * (1 if self._on_last_stage else group.tp_size) > 1:
            shared = self._share(rows, int(wanted.max()), receive)
        if not self.trims:
            return Drafts(plan.drafts, shared)
        table.flush()
        return Drafts(np.minimum(table.drafted.numpy()[plan.rows], plan.drafts), shared)

    def _share(self, host_rows: Array, most: int, receive: Receive | None) -> Tensor:
        """Give this rank the drafter's drafts: [rows, their number and then the tokens]."""
        table = self._request_table
        table.flush()
        rows, offsets = to_device([host_rows[:, None], 1 + np.arange(most)], table.device)
        places = (table.computed[rows] + offsets).clamp_(max=table.max_len - 1)
        shared = torch.cat([table.drafted[rows], table.tokens[rows, places]], dim=1)
        if self._on_last_stage:  # so the first stage waits until the last has come to this plan
            self._group.send_back(shared)
        (receive or self._group.broadcast)(shared)
        table.drafted[rows], table.tokens[rows, places] = shared[:, :1], shared[:, 1:]
        return shared
