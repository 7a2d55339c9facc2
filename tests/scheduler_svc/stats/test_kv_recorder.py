import numpy as np

from octavo_core.protocol.kv_transfer import KVHoldings, KVReport, Tier, TierUsage
from scheduler_svc.stats.kv_recorder import KVRecorder
from scheduler_svc.stats.recorder import Recorder
from tests.support.planning import Rig


def test_a_summary_has_only_its_window_and_the_totals_have_all():
    now = 0.5
    recorder = KVRecorder(lambda: now)
    silence = KVHoldings(id=0, tiers=np.zeros(2, np.uint8), error="it is silent")
    recorder.admitted(100, 64)
    recorder.take_report(KVReport(holdings=[silence], usage=TierUsage(damaged_blocks=2)))
    now = 100.5
    recorder.admitted(50, 48)
    recorder.reused({Tier.DISK: 16, Tier.PEER: 16})
    recorder.loaded(Tier.PEER, "complete", 16, 0.1)
    recorder.loaded(Tier.PEER, "failed", 0, 0.1)
    recorder.loaded(Tier.DISK, "failed", 0, 0.1)
    recorder.take_report(KVReport(usage=TierUsage(damaged_blocks=3)))

    recent, whole = recorder.summarize(60), recorder.summarize(100)
    assert recent.tokens == {"computed": 2, "device": 16, "host": 0, "disk": 16, "peer": 16}
    assert (recent.pulls, recent.failed_pulls, recent.peer_error) == (2, 1, "")
    assert (whole.pulls, whole.failed_pulls, whole.peer_error) == (3, 2, "it is silent")
    assert (recent.damaged_blocks, whole.damaged_blocks) == (1, 3)
    assert recorder.totals["tokens", Tier.DEVICE] == whole.tokens["device"] == 80


def test_what_a_preempted_request_loads_is_not_counted_again():
    rig = Rig()
    recorder = Recorder(rig.planner)
    rig.submit([5] * 9, 2)
    rig.plan()
    [state] = (each.state for each in rig.planner.batch.running)
    state.preempted = True
    recorder.admitted(state, 8)
    recorder.kv_reused({Tier.HOST: 8})
    assert recorder.kv.totals == {("tokens", Tier.NONE): 9}
