"""A report that 0.1.0 wrote of the run in samples.py, beside this release's."""

import json
from pathlib import Path

import pytest

from octavo.bench.plot import curve_of, draw, read_curve
from octavo.bench.report import Report
from octavo.bench.summary import Objectives, summarize
from octavo.bench.traffic import Level
from octavo.bench.workload import Span, Workload
from tests.octavo.bench.samples import RUN

RELEASED = Path(__file__).with_name("report_0.1.0.json")


@pytest.fixture
def report():
    levels = [(Level(4), summarize([RUN]))]
    return Report(
        label="today",
        target="",
        model="",
        workload=Workload(count=5, inputs=Span(10, 30), outputs=Span(1, 11)),
        objectives=Objectives(),
        levels=levels,
    ).as_dict()


def test_every_figure_of_the_released_format_is_still_written(report):
    [released], [level] = json.loads(RELEASED.read_text())["levels"], report["levels"]
    assert {name: level[name] for name in released} == released


def test_released_report_plots_beside_a_new_one(report, tmp_path):
    old, new = read_curve(RELEASED), curve_of(report)
    assert old.points == new.points and old.points["tpot_ms"][0].median == pytest.approx(100)
    draw([old, new], path := tmp_path / "both.svg")
    assert "released" in path.read_text() and "today" in path.read_text()
