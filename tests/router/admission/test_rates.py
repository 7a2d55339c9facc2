from types import SimpleNamespace

import pytest

from octavo_core.errors import RateLimited
from router.admission.exchange import Exchange
from router.admission.rates import TOKENS, RateLimiter
from router.keys import Key, Rates

KEY = Key(name="a", tenant="a", rates=Rates(60, 600))


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


def limiter(clock, key=KEY):
    rates = RateLimiter(lambda: clock.now)
    rates.configure([key])
    return rates


def admitted(rates, tries=1000):
    for count in range(tries):
        try:
            rates.admit_request(Exchange(key=KEY), generates=True)
        except RateLimited:
            return count
    return tries


def test_key_gets_a_minutes_worth_at_once_and_then_its_rate(clock):
    rates = limiter(clock)
    clock.now = 3600  # idling saves no more
    assert admitted(rates) == 60
    clock.now += 10
    assert admitted(rates) == 10


def test_output_is_a_debt_and_retry_after_is_when_it_is_paid(clock):
    rates, exchange = limiter(clock), Exchange(key=KEY)
    rates.spend("a", TOKENS, 1504)
    with pytest.raises(RateLimited, match="600 tokens a minute"):
        rates.admit_request(exchange, generates=True)
    assert exchange.rate_headers == {
        "retry-after": "91",
        "retry-after-ms": "90500",
        "x-ratelimit-limit-requests": "60",
        "x-ratelimit-remaining-requests": "60",
        "x-ratelimit-reset-requests": "0s",
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "2m31s",
    }
    rates.admit_request(Exchange(key=KEY), generates=False)
    clock.now = 90.4
    assert admitted(rates, 1) == 0
    clock.now = 90.6
    assert admitted(rates, 1) == 1


def test_reload_keeps_what_a_key_has_used(clock):
    rates = limiter(clock)
    assert admitted(rates, 50) == 50
    rates.configure([Key(name="a", tenant="a", rates=Rates(70))])
    assert admitted(rates) == 20
    rates.configure([Key(name="a", tenant="a")])
    assert admitted(rates) == 1000


@pytest.mark.parametrize(("used", "wait"), [(300, 10), (1200, 70)])
def test_lowered_rate_does_not_make_a_debt_of_what_was_allowed(clock, used, wait):
    rates, exchange = limiter(clock), Exchange(key=KEY)
    rates.spend("a", TOKENS, used)
    rates.configure([Key(name="a", tenant="a", rates=Rates(tokens_per_minute=6))])
    with pytest.raises(RateLimited, match=f"try again in {wait} s"):
        rates.admit_request(exchange, generates=True)


def test_processes_count_each_others_requests_once(clock):
    one, two = limiter(clock), limiter(clock)
    for count in (10, 15):
        admitted(one, count)
        admitted(two, 5)
        for _ in range(2):
            one.follow(2, two.report())
            two.follow(1, one.report())
    assert admitted(one) == admitted(two) == 25


def test_restarted_process_takes_over_the_level_and_not_the_history(clock):
    old = limiter(clock)
    for _ in range(10):
        clock.now += 60
        admitted(old, 40)
    old.follow(2, limiter(clock).report())
    new = limiter(clock)
    new.follow(1, old.report())
    assert admitted(new) == 20
    old.follow(2, new.report())
    assert admitted(old) == 0
