import pytest

from octavo_core.errors import Overloaded
from octavo_core.runtime.shared_limit import SharedLimit
from router.admission.bodies import SMALL_BODY_BYTES, OpenBody
from router.keys import Key


def test_full_budget_refuses_only_large_bodies_of_the_key_that_filled_it():
    budget, flood = SharedLimit(100_000), Key(name="flood", tenant="flood")
    with OpenBody(budget, flood) as first:
        first.grow(10_000)
        first.grow(90_000)
        with OpenBody(budget, flood) as second:
            second.grow(SMALL_BODY_BYTES)
            with pytest.raises(Overloaded, match="100000 bytes"):
                second.grow(1)
        with OpenBody(budget, Key(name="other", tenant="other")) as body:
            body.grow(50_000)
    with OpenBody(budget, flood) as body:
        body.grow(100_000)
        with pytest.raises(Overloaded):
            body.grow(1)
