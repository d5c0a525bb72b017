from hypothesis import given
from hypothesis import strategies as st

from fedwatt_coordinator.dispatch.names import Names


def test_a_restarted_agent_takes_its_name_over_after_a_moment():
    names = Names()
    assert [names.check_in("a", "old", 0), names.check_in("a", "new", 1)] == ["holds", "waits"]
    assert [names.hand_over(3.9), names.hand_over(4)] == [[], ["a"]]
    assert names.check_in("a", "new", 4) == "holds"
    assert names.check_in("a", "old", 9) == "refused", "it was only slow to come back, and the two must not take turns"


def test_a_second_agent_is_refused_once_the_first_speaks_again():
    names = Names()
    standings = [names.check_in("a", instance, now_s) for now_s, instance in enumerate(["x", "y", "x", "y", "x"])]
    assert standings == ["holds", "waits", "holds", "refused", "holds"]
    assert names.hand_over(100) == []


def test_a_name_that_has_gone_silent_is_free():
    names = Names()
    names.check_in("a", "x", 0)
    names.forget_silent(100)
    assert names.check_in("a", "y", 100) == "holds"


@given(st.lists(st.tuples(st.sampled_from("xyz"), st.floats(0, 5))))
def test_the_holder_changes_only_after_a_silence(hellos):
    names, now_s, holder, heard_s = Names(), 0.0, None, -1000.0
    for instance, gap_s in hellos:
        now_s += gap_s
        names.hand_over(now_s)
        names.forget_silent(now_s)
        if names.check_in("a", instance, now_s) == "holds":
            assert instance == holder or now_s - heard_s >= 2.999
            holder, heard_s = instance, now_s
