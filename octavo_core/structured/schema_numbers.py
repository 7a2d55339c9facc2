"""The numeric keywords of JSON Schema, as llguidance can enforce them."""

import math
from decimal import ROUND_DOWN, Decimal
from fractions import Fraction
from typing import Any

BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
EXACT_INTEGERS = 2**53 - 1  # llguidance holds numbers as doubles
_ENDLESS = 2**31 - 1
_MAX_PLACES = 15
_CLOSING_PLACES = 9  # an open bound moves inwards by a billionth of its range


def narrow_wide_bounds(schema: dict[str, Any]) -> None:
    """Bounds such as those of int64 are not exact as doubles. A narrower range is still valid."""
    for keyword, sign in BOUNDS.items():
        if sign * schema.get(keyword, 0) > EXACT_INTEGERS:
            schema[keyword] = sign * EXACT_INTEGERS


def drop_endless_counts(schema: dict[str, Any]) -> None:
    """Generators write the largest integer for "no limit". No reply is that long."""
    for keyword in ("maxLength", "maxItems", "maxProperties"):
        if schema.get(keyword, 0) >= _ENDLESS:
            del schema[keyword]


def close_open_bounds(schema: dict[str, Any]) -> None:
    """llguidance allows 0 above an exclusive minimum of 0, if the maximum is less than 1 away."""
    for keyword, closed in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if (bound := schema.get(keyword)) is None or bound % 1:
            continue
        sign = BOUNDS[keyword]
        others = [schema[each] for each in BOUNDS if BOUNDS[each] != sign and each in schema]
        if width := min((w for each in others if 0 < (w := sign * (bound - each)) < 1), default=0):
            step = max(10.0 ** math.floor(math.log10(width) - _CLOSING_PLACES), math.ulp(bound))
            inside = float(_exact(schema.pop(keyword)) - sign * _exact(step))
            schema[closed] = sign * min(sign * inside, sign * schema.get(closed, inside))


def allow_short_forms(schema: dict[str, Any]) -> None:
    """llguidance wants 0.90 under a maximum of 0.95, and 0.50 for a multiple of 0.25."""
    bounds = {keyword: schema[keyword] for keyword in BOUNDS if keyword in schema}
    step = schema.get("multipleOf")
    steps = _coarser_steps(step) if step else []
    cut = {value for bound in bounds.values() for value in _truncations(bound)}
    cut = {each for each in cut if not step or Fraction(repr(each)) % Fraction(repr(step)) == 0}
    if not steps and not cut:
        return
    for keyword in (*bounds, "multipleOf"):
        schema.pop(keyword, None)
    forms = [bounds | {"multipleOf": each} for each in (step, *steps)] if step else [bounds]
    if cut:
        forms.append(bounds | {"enum": sorted(cut)})
    schema.setdefault("allOf", []).append({"anyOf": forms})


def _exact(number: float) -> Decimal:
    return Decimal(repr(number))


def _places(number: float) -> int:
    return min(_MAX_PLACES, -int(_exact(number).normalize().as_tuple().exponent))


def _truncations(bound: float) -> list[float]:
    units = (Decimal(10) ** -places for places in range(_places(bound)))
    return [float(_exact(bound).quantize(unit, ROUND_DOWN)) + 0.0 for unit in units]


def _coarser_steps(step: float) -> list[float]:
    """For each smaller number of decimal places, the least multiple that needs no more."""
    places = _places(step)
    digits = int(_exact(step).scaleb(places))
    if digits <= 1:
        return []
    return [math.lcm(digits, 10**fewer) / 10**places for fewer in range(1, places)]
