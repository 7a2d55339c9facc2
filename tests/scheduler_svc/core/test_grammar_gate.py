"""The planner beside grammars that are slow. The fake engine checks every use of a matcher."""

from octavo_core.protocol.request import End
from scheduler_svc.core.grammar_gate import MAX_TASKS
from tests.support.fake_matchers import FakeMatchers
from tests.support.planning import Rig


def rig_with(settings=None, *, ready=lambda: True, slow=lambda: False, **limits):
    return Rig(settings, {"matchers": FakeMatchers(ready, slow)}, **limits)


def run_until_end(rig, request_id):
    for _ in range(200):
        rig.step()
        if request_id in rig.ends:
            return
    raise AssertionError("it never ends")


def test_a_call_is_compiled_once_through_choices_prompts_and_preemptions():
    rig = rig_with(num_blocks=12)
    ids = [i for first in (1, 2) for i in rig.submit_choices(4, [first] * 3, 16, grammar="g")]
    rig.finish()
    assert any(map(rig.preemptions, ids))
    assert [rig.outputs[i] for i in ids] == [rig.expected(i) for i in ids]
    assert rig.engine.matchers.compiled == ["g"]
    assert not rig.engine.matchers.by_id


def test_salts_share_no_compilation():
    rig = rig_with()
    for salt in "ab":
        rig.submit([1], grammar="g", salt=salt)
    rig.finish()
    assert rig.engine.matchers.compiled == ["g", "g"]


def test_a_request_takes_no_row_and_preempts_nobody_until_its_matcher_is_ready():
    done = []
    rig = rig_with({"scheduling_policy": "priority"}, ready=lambda: done, max_num_seqs=1)
    plain = rig.submit([2], 8, priority=5)
    rig.step()
    urgent = rig.submit([1], grammar="g")
    run_until_end(rig, plain)
    assert not rig.preemptions(plain) and not rig.updates[urgent]
    done.append(True)
    rig.finish()
    assert rig.ends[urgent] is End.LENGTH


def test_one_keys_many_grammars_leave_room_for_anothers():
    rig = rig_with(ready=lambda: False)
    for i in range(3 * MAX_TASKS):
        rig.submit([1], grammar=f"heavy {i}", tenant="heavy")
    rig.submit([1], grammar="light", tenant="light")
    rig.step()
    compiled = rig.engine.matchers.compiled
    assert len(compiled) == MAX_TASKS + 1 and "light" in compiled


def test_an_aborted_request_leaves_no_matcher_behind():
    rig = rig_with(ready=lambda: False)
    request_id = rig.submit([1], grammar="g")
    rig.step()
    rig.abort(request_id)
    rig.finish()
    assert rig.engine.matchers.compiled and not rig.engine.matchers.by_id


def test_a_row_whose_mask_is_not_ready_sits_out_while_the_others_go_on():
    stuck = []
    rig = rig_with(ready=lambda: not stuck, slow=lambda: True)
    slow = rig.submit([1], 12, grammar="g")
    while len(rig.outputs[slow]) < 3:
        rig.step()
    stuck.append(True)
    run_until_end(rig, rig.submit([2], 20))
    assert len(rig.outputs[slow]) == 3
    stuck.clear()
    rig.finish()
    assert rig.outputs[slow] == rig.expected(slow) and rig.preemptions(slow) == 1
