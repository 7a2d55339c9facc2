import pytest

from octavo.bench.options import DEFAULTS, choose_levels, choose_workload
from octavo.bench.presets import PRESETS
from octavo.bench.settings import TrafficSettings, WorkloadSettings
from octavo.bench.traffic import Level
from octavo_core.errors import OctavoError


def workload(**flags):
    return choose_workload(WorkloadSettings(**flags), DEFAULTS["serve"])


def lengths(conversations):
    return [(len(turn.prompt), turn.max_tokens) for [turn] in conversations]


@pytest.mark.parametrize(
    ("name", "count", "tokens_in", "tokens_out", "temperature"),
    [
        ("W1", 1, 32, 256, 0),
        ("W2", 256, 144_831, 144_160, 0.6),
        ("W3", 64, 65_536, 16_384, 0),
        ("W4", 16, 65_536, 16, 0),
        ("C1", 1, 32, 64, 0),
        ("C2", 32, 4710, 1873, 0),
        ("C3", 16, 8448, 256, 0),
    ],
)
def test_presets_hold_the_work_that_published_figures_were_taken_on(
    name, count, tokens_in, tokens_out, temperature
):
    chosen = workload(preset=name)
    inputs, outputs = zip(*lengths(chosen.draw()), strict=True)
    assert (len(inputs), sum(inputs), sum(outputs)) == (count, tokens_in, tokens_out)
    assert (chosen.name, chosen.params.temperature) == (name, temperature)


def test_each_run_has_the_same_lengths_and_new_tokens():
    first, second = PRESETS["C2"].draw(), PRESETS["C2"].draw()
    assert lengths(first) == lengths(second) != lengths(workload(preset="C2", seed=1).draw())
    assert all(a.prompt[:16] != b.prompt[:16] for [a], [b] in zip(first, second, strict=True))


def test_shared_prefixes_are_taken_in_turn():
    chosen = workload(num_requests=4, prefix_len=20, num_prefixes=2, input_len="8", vocab_size=500)
    a, b, c, d = (turn.prompt for [turn] in chosen.draw())
    assert a[:20] == c[:20] != b[:20] == d[:20]
    assert a[20:] != c[20:]
    assert (len(a), chosen.name) == (28, "shared-prefix")
    assert max(a + b + c + d) < 500


def test_a_preset_that_a_flag_changes_loses_its_name():
    assert workload(preset="W2", num_requests=8).name == "W2, changed"
    assert workload(preset="W3", top_k=5).name == "W3, changed"


def test_levels_come_from_the_flags_and_then_from_the_workload():
    def levels(**flags):
        return choose_levels(TrafficSettings(**flags), PRESETS["C2"])

    assert levels() == [Level(16)]
    assert levels(concurrency="1, 4") == [Level(1), Level(4)]
    assert levels(request_rate="0.5,2") == [Level(None, 0.5), Level(None, 2)]
    assert levels(request_rate="3", concurrency="8") == [Level(8, 3)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"concurrency": "0"}, "--concurrency must be"),
        ({"concurrency": "1.5"}, "--concurrency must be"),
        ({"concurrency": "33"}, "cannot be reached with 32"),
        ({"request_rate": "nan"}, "--request-rate must be"),
        ({"request_rate": "inf"}, "--request-rate must be"),
        ({"request_rate": "1,2", "concurrency": "1,2"}, "not both"),
    ],
)
def test_bad_levels_are_refused(flags, message):
    with pytest.raises(OctavoError, match=message):
        choose_levels(TrafficSettings(**flags), PRESETS["C2"])


@pytest.mark.parametrize("text", ["", "0", "-5", "9-3", "1e3", "1,024", "99999999999"])
def test_bad_lengths_are_refused(text):
    with pytest.raises(OctavoError, match="--input-len must be"):
        workload(input_len=text)
