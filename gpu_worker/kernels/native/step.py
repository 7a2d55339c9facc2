"""`StepOps` on a CPU. Each method launches one kernel of `csrc/batch.c` or `csrc/choose.c`."""

from torch import Tensor

from gpu_worker.kernels import step
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.structs import Fields
from gpu_worker.kernels.step import (
    BatchTensors,
    Bitmask,
    Requests,
    Results,
    RowSettings,
    Samples,
    TableTensors,
    Writes,
)


class NativeStepOps:
    launcher: Launcher

    def apply_writes(self, memory: Tensor, writes: Writes) -> None:
        self.launcher.launch("apply_writes", 1, memory=memory, **writes._asdict())

    def draft_ngrams(self, table: TableTensors, rows: Tensor, wanted: Tensor) -> None:
        self.launcher.launch(
            "draft_ngrams",
            len(rows),
            table=_table_fields(table),
            rows=rows,
            wanted=wanted,
            shortest=step.SHORTEST_MATCH,
            longest=step.MAX_MATCH,
            look_back=step.LOOK_BACK,
        )

    def build_batch(
        self,
        table: TableTensors,
        block_size: int,
        requests: Requests,
        out: BatchTensors,
        drafting: bool = False,
    ) -> None:
        self.launcher.launch(
            "build_batch",
            len(requests.rows),
            table=_table_fields(table),
            block_size=block_size,
            requests=requests._asdict(),
            drafting=drafting,
            max_tokens=len(out.token_ids),
            max_requests=len(out.seq_lens),
            max_blocks=out.block_tables.shape[2],
            **out._asdict(),
        )

    def choose(
        self,
        logits: Tensor,
        table: TableTensors,
        settings: RowSettings,
        samples: Samples,
        results: Results,
        bitmask: Bitmask | None = None,
        drafting: bool = False,
    ) -> None:
        self.launcher.launch(
            "choose",
            len(logits),
            logits=logits,
            table=_table_fields(table),
            draws=settings.draws._asdict(),
            settings=settings.logits._asdict() | {"width": settings.logits.bias_ids.shape[1]},
            samples=samples._asdict(),
            bitmask=bitmask._asdict() if bitmask else None,
            drafting=drafting,
            **results._asdict(),
        )


def _table_fields(table: TableTensors) -> Fields:
    groups, rows, max_blocks = table.block_tables.shape
    sizes = {"groups": groups, "rows": rows, "max_len": table.tokens.shape[1]}
    return table._asdict() | sizes | {"max_blocks": max_blocks}
