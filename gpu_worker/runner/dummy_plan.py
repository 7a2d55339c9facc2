"""Plans that no scheduler made, for the steps that a worker runs by itself at start."""

from collections.abc import Sequence

import numpy as np

from gpu_worker.batch.layout import ragged
from octavo_core.protocol.plan import NewRequest, Plan
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Sampling


def dummy_plan(
    spec: ReplicaSpec,
    sampling: Sampling,
    cached: Sequence[int],
    counts: Sequence[int],
    drafts: int = 0,
    own_blocks: bool = False,
) -> Plan:
    """Row i gets a new request, and computes counts[i] tokens after cached[i].

    Every row uses block 0 throughout, so that any pool will do. With `own_blocks` a lone row has
    a block for each group and column, and the same ones in every such plan.
    """
    lengths = np.add(cached, counts)
    rows = np.arange(len(lengths), dtype=np.int32)
    new_requests = [
        NewRequest(
            row=row,
            token_ids=(np.arange(length, dtype=np.int32) * 37 + 11) % spec.model.vocab_size,
            prompt_len=length,
            computed=cached[row],
            sampling=sampling,
        )
        for row, length in enumerate(lengths.tolist())
    ]
    owners, columns = ragged(-(-(lengths + drafts) // spec.model.block_size))
    count = len(spec.kv_groups)
    groups, columns = (
        np.repeat(np.arange(count, dtype=np.int32), len(owners)),
        np.tile(columns, count),
    )
    return Plan(
        number=0,
        released_rows=rows[:0],
        new_requests=new_requests,
        block_groups=groups,
        block_rows=np.tile(rows[owners], count),
        block_columns=columns,
        block_ids=columns * count + groups if own_blocks else np.zeros_like(columns),
        rows=rows,
        counts=np.array(counts, np.int32),
        drafts=np.full_like(rows, drafts),
    )
