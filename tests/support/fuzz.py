"""The pytest plugin of `make fuzz`: every hypothesis test, with fresh seeds, for a given time.

The slow ones, which are the native kernels under the sanitizers, get half of that time.
"""

import secrets
import time
from collections import Counter
from functools import wraps
from itertools import count

import pytest
from hypothesis import seed, settings
from hypothesis.errors import FlakyStrategyDefinition, UnsatisfiedAssumption

CASES_IN_A_ROUND = 2000  # hypothesis remembers every case of one


class TimeIsUp(BaseException):
    """Hypothesis takes an `Exception` for a finding."""


def pytest_addoption(parser):
    parser.addoption("--fuzz-minutes", type=float, required=True)
    parser.addoption("--fuzz-seed", type=int, default=secrets.randbits(32))


def pytest_configure(config):
    settings.register_profile("fuzz", settings(), max_examples=CASES_IN_A_ROUND, print_blob=True)
    settings.load_profile("fuzz")
    config.pluginmanager.register(Fuzzer(config.option.fuzz_minutes, config.option.fuzz_seed))


def pytest_ignore_collect(collection_path):
    """To import the other test files would take a minute."""
    return (
        collection_path.suffix == ".py" and b"@given" not in collection_path.read_bytes()
    ) or None


def _is_slow(item):
    return bool(item.get_closest_marker("slow"))


class Fuzzer:
    def __init__(self, minutes, first_seed):
        self._minutes, self._first_seed = minutes, first_seed
        self._cases, self._seconds = Counter(), Counter()  # by file

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        kinds, test = Counter(map(_is_slow, pyfuncitem.session.items)), pyfuncitem.obj
        share = 60 * self._minutes / len(kinds) / kinds[_is_slow(pyfuncitem)]
        arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
        inner, file, start = test.hypothesis.inner_test, pyfuncitem.location[0], time.monotonic()
        test.hypothesis.inner_test = self._counting(inner, file, share)
        try:
            for number in count():
                seed(f"{self._first_seed} {pyfuncitem.nodeid} {number}")(test)(**arguments)
        except TimeIsUp:
            return True
        except FlakyStrategyDefinition as error:  # as a case that was cut off may seem to be
            if not isinstance(error.__context__, TimeIsUp):
                raise
            return True
        finally:
            test.hypothesis.inner_test = inner
            self._seconds[file] += time.monotonic() - start

    def _counting(self, inner, file, seconds):
        """The time runs from the first case, which pays for imports, and stops at a finding."""
        deadline, has_failed = None, False

        @wraps(inner)
        def case(*args, **kwargs):
            nonlocal deadline, has_failed
            if deadline and not has_failed and time.monotonic() > deadline:
                raise TimeIsUp
            try:
                inner(*args, **kwargs)
            except (Exception, pytest.fail.Exception) as error:
                has_failed |= not isinstance(error, UnsatisfiedAssumption)
                raise
            deadline = deadline or time.monotonic() + seconds
            self._cases[file] += 1

        return case

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section(f"--fuzz-seed {self._first_seed}")
        rows = [(self._cases[file], seconds, file) for file, seconds in self._seconds.items()]
        for cases, seconds, name in [*rows, (self._cases.total(), self._seconds.total(), "all")]:
            terminalreporter.line(f"{cases:>11,} cases {seconds:>6.0f} s  {name}")
