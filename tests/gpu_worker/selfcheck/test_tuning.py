"""Choosing on a fake card, whose candidates say how fast and how right they are."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.pytorch.portable import PortableOps
from gpu_worker.kernels.select import Backends
from gpu_worker.selfcheck import choice_cache, step_down, tuning
from gpu_worker.selfcheck.case import Case
from gpu_worker.selfcheck.choice_cache import ChoiceCache
from gpu_worker.selfcheck.faults import FaultNote, Level
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings

pytest.importorskip("triton")

CPU = torch.device("cpu")


class Tile(NamedTuple):
    seconds: float
    fault: str | None = None  # "wrong", "writes nothing", or the text of an error


class FakeCard:
    """One start of a worker."""

    def __init__(self, *tiles, name="a product", processors=3, broken=(), chain=1):
        self.choice, self.choices = Choice(name, tiles), Choices(processors, True)
        self.tuner = tuning.Tuner(self.choices, ChoiceCache(CPU, processors))
        self.runs, self.made_under, self._broken = [], [], broken
        self._out = torch.zeros(1)  # an allocator gives each run the same memory
        self.problem = self.tuner.decide(self.choice, self._make_cases, 1e-3, chain)
        self.chosen = self.choices[self.choice]

    def _make_cases(self):
        self.made_under.append(self.choices[self.choice])
        return [Case("its case", self._run, torch.ones(1))]

    def _run(self):
        self.runs.append(tile := self.choices[self.choice])
        self._out.seconds = tile.seconds
        if tile.fault == "writes nothing":
            return self._out
        if tile.fault not in (None, "wrong"):
            raise RuntimeError(tile.fault)
        return self._out.fill_(2 if tile.fault or tile in self._broken else 1)


@pytest.fixture(autouse=True)
def fake_timing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "gpu_seconds", lambda work: sum(out.seconds for out in work()))


def test_the_fastest_that_is_right_wins(caplog):
    card = FakeCard(Tile(9), Tile(1, "wrong"), Tile(2, "out of resource"), Tile(5), Tile(7))
    assert (card.chosen, card.problem) == (Tile(5), None)
    assert "its case: an error of 1 where 0.001 is allowed" in caplog.text


def test_a_candidate_does_not_pass_on_the_result_that_the_one_before_left():
    assert FakeCard(Tile(9), Tile(1, "writes nothing")).chosen == Tile(9)


def test_the_default_is_kept_against_a_gain_that_may_be_noise():
    assert FakeCard(Tile(100), Tile(99)).chosen == Tile(100)


@pytest.mark.parametrize(("tiles", "rechecked"), [((1, 2), []), ((2, 1), [Tile(1)])])
def test_a_warm_start_times_nothing(tiles, rechecked):
    cold, warm = (FakeCard(*map(Tile, tiles)) for _ in range(2))
    assert (cold.tuner.timed, warm.tuner.timed) == (1, 0)
    assert (warm.chosen, warm.runs) == (Tile(1), rechecked)


def test_a_chain_is_made_only_to_be_timed():
    cold, warm = (FakeCard(Tile(2), Tile(1), chain=8) for _ in range(2))
    assert (len(cold.made_under), cold.runs.count(Tile(1))) == (8, 1 + 8 * tuning.ROUNDS)
    assert (len(warm.made_under), warm.runs) == (1, [Tile(1)])


def test_a_chain_is_not_made_under_a_winner_that_has_gone_wrong():
    FakeCard(Tile(2), Tile(1))
    assert FakeCard(Tile(2), Tile(1), broken=[Tile(1)], chain=3).made_under == [Tile(2)] * 3


def test_a_winner_that_has_gone_wrong_is_replaced():
    tiles = (Tile(3), Tile(1), Tile(2))
    FakeCard(*tiles)
    assert FakeCard(*tiles, broken=[Tile(1)]).chosen == Tile(2)
    assert FakeCard(*tiles).chosen == Tile(2)


@pytest.mark.parametrize("change", ["shape", "candidates", "card", "torch", "triton", "source"])
def test_any_change_is_timed_again(monkeypatch, tmp_path, change):
    (source := tmp_path / "kernel.py").write_text("first")
    monkeypatch.setattr(choice_cache.gpu, "__file__", str(source))
    FakeCard(Tile(2), Tile(1))
    if change == "torch":
        monkeypatch.setattr(torch, "__version__", "9.0")
    if change == "triton":
        monkeypatch.setattr(choice_cache, "version", lambda _: "9.0")
    if change == "source":
        source.write_text("second")
    options = {"shape": {"name": "another"}, "card": {"processors": 4}}.get(change, {})
    more = [Tile(3)] * (change == "candidates")
    assert FakeCard(Tile(2), Tile(1), *more, **options).tuner.timed == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-3], lambda b: b"\xff" + b])
def test_a_damaged_entry_is_timed_again(damage):
    [entry] = FakeCard(Tile(2), Tile(1)).tuner.cache.folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [FakeCard(Tile(2), Tile(1)).tuner.timed for _ in range(2)] == [1, 0]


def test_ranks_that_write_at_once_never_read_half_an_entry():
    choice = Choice("a product" * 20_000, (Tile(2), Tile(1)))

    def rank(index):
        cache = ChoiceCache(CPU, 3)
        return {(cache.write(choice, index % 2), cache.read(choice))[1] for _ in range(30)}

    with ThreadPoolExecutor(4) as ranks:
        assert set().union(*ranks.map(rank, range(4))) == {0, 1}
    assert len(list(ChoiceCache(CPU, 3).folder.iterdir())) == 1


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path, caplog):
    (tmp_path / "octavo").write_text("a file in the way")
    assert FakeCard(Tile(2), Tile(1)).chosen == Tile(1)
    assert "each start will repeat them" in caplog.text


def test_a_timing_that_fails_leaves_a_right_candidate_and_no_entry(monkeypatch, caplog):
    def fails(_):
        raise RuntimeError("capture failed")

    monkeypatch.setattr(tuning, "gpu_seconds", fails)
    card = FakeCard(Tile(1, "wrong"), Tile(3), Tile(2))
    assert (card.chosen, card.problem) == (Tile(3), None)
    assert card.tuner.cache.read(card.choice) is None
    assert "not timed for: a product (RuntimeError: capture failed)" in caplog.text


def test_a_lack_of_memory_is_not_held_against_a_candidate():
    card = FakeCard(Tile(2), Tile(1, "cannot allocate memory"))
    assert (card.chosen, card.tuner.cache.read(card.choice)) == (Tile(2), None)


def test_a_cuda_fault_ends_the_start():
    with pytest.raises(RuntimeError, match="illegal memory access"):
        FakeCard(Tile(2), Tile(1, "an illegal memory access"))


def choose_ops(monkeypatch, mode, level=Level.FULL):
    """Tuning finds no right candidate for the fastest backend's products."""
    fastest, note = TorchOps(), FaultNote("model", CPU)
    fastest.name, note.level = "fake", level
    problem = FakeCard(Tile(1, "wrong"), Tile(2, "wrong")).problem
    monkeypatch.setattr(step_down, "tune", lambda *_: {(Kernel.LINEAR, "fake"): problem})
    steps = step_down.StepDown(WorkerSettings(kernel_check=mode), Group(), CPU, note)
    steps.choose_ops(Backends((fastest, PortableOps())), [])
    return steps.taken


def test_a_kernel_with_no_right_candidate_steps_down(monkeypatch):
    assert choose_ops(monkeypatch, "step-down")["linear"] == "PyTorch"
    with pytest.raises(StartupError, match=r"linear kernel of fake failed its check \(its case"):
        choose_ops(monkeypatch, "strict")


def test_nothing_is_timed_without_the_check_or_after_a_fault(monkeypatch):
    assert "linear" not in choose_ops(monkeypatch, "off")
    assert "linear" not in choose_ops(monkeypatch, "step-down", Level.NO_REPLAY)
