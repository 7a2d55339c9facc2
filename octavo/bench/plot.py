"""Throughput against latency: a line for each report, a point for each of its levels."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from octavo_core.errors import OctavoError

FORMATS = (".svg", ".png", ".pdf")
PANELS = {"tpot_ms": "ms per later token", "ttft_ms": "ms to the first token"}


@dataclass(frozen=True, slots=True)
class Point:
    throughput: float
    median: float
    tail: float
    note: str


@dataclass(frozen=True, slots=True)
class Curve:
    label: str
    points: dict[str, list[Point]]  # by panel


def check_can_plot(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise OctavoError(f"The plot's name must end in one of {', '.join(FORMATS)}.")
    if find_spec("matplotlib") is None:
        raise OctavoError(
            "Plots need matplotlib; install Octavo with its plot extra, "
            'as in `pip install ".[plot]"` in a clone.'
        )


def read_curve(path: Path) -> Curve:
    try:
        return curve_of(json.loads(path.read_bytes()))
    except OSError as error:
        raise OctavoError(f"Cannot read {path} ({error.strerror}).") from None
    except (ValueError, KeyError, TypeError):
        raise OctavoError(f"{path} is not what `octavo bench --output-json` writes.") from None


def curve_of(report: dict[str, Any]) -> Curve:
    points = {
        panel: [_point(level, level[panel]) for level in report["levels"] if level[panel]]
        for panel in PANELS
    }
    return Curve(str(report["label"]), points)


def _point(level: dict[str, Any], spread: dict[str, float]) -> Point:
    rate, failed = level["request_rate"], level["failed"]
    note = f"{rate:g}/s" if rate else str(level["concurrency"] or level["requests"])
    note += f" ({failed} failed)" if failed else ""
    throughput = float(level["output_tokens_per_second"])
    return Point(throughput, float(spread["p50"]), float(spread["p99"]), note)


def draw(curves: Sequence[Curve], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Text stays text in an SVG, and a label with dollar signs is not taken for a formula.
    with rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=(10, 4), layout="constrained")
        for place, (panel, title) in enumerate(PANELS.items(), 1):
            axes = figure.add_subplot(1, len(PANELS), place)
            for index, curve in enumerate(curves):
                points, color = curve.points[panel], f"C{index}"
                rates = [point.throughput for point in points]
                axes.plot(rates, [p.median for p in points], "o-", color=color, label=curve.label)
                axes.plot(rates, [p.tail for p in points], ":", color=color)
                for point in points:
                    spot = (point.throughput, point.median)
                    axes.annotate(point.note, spot, (5, -11), textcoords="offset points", size=8)
            axes.set(xlabel="output tokens a second", ylabel=f"{title} (median; dotted, p99)")
            axes.set(xlim=(0, None), ylim=(0, None))
            axes.grid(alpha=0.3)
        figure.axes[0].legend()
        try:
            figure.savefig(path)
        except OSError as error:
            raise OctavoError(f"Cannot write {path} ({error.strerror}).") from None
