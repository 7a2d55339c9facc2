"""The flags of 366 published `vllm serve` lines, commonest first, and what becomes of each."""

import shlex
from typing import NamedTuple

from tests.support.programs import ROOT


class Row(NamedTuple):
    flag: str
    uses: str
    outcome: str  # honoured, harmless or refused
    arguments: str
    expected: str

    @property
    def words(self):
        return [self.flag, *shlex.split(self.arguments)]


_LINES = (ROOT / "tests/support/vllm_flags.tsv").read_text().splitlines()
ROWS = [Row(*line.split("\t")) for line in _LINES[1:]]
