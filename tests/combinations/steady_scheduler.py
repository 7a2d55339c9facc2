"""`octavo scheduler`, with fakes for its choices that go by the machine's speed.

It drafts, lengthens plans and loads KV wherever it may, and not only where that is quicker.
"""

from octavo.cli.main import main
from scheduler_svc.core.kv_loads.rates import Rates
from scheduler_svc.core.pacing import Pacing
from scheduler_svc.core.speculation.adaptive import AdaptiveDraftPolicy

DRAFTS = (3, 1, 0, 2, 3)


def choose_drafts(policy, decoders):
    return [DRAFTS[each.num_scheduled_tokens % len(DRAFTS)] for each in decoders]


if __name__ == "__main__":
    AdaptiveDraftPolicy.choose = choose_drafts
    Pacing.steps = lambda pacing, *_: pacing.most_steps
    Rates.loaded = Rates.computed = lambda *_: None  # a load that is not measured counts as free
    Rates.deadline = lambda *_: 60.0
    main()
