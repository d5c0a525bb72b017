"""A service's account of each device's epsilon, and the fleet's total."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from random import Random

import pytest

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.submitting import submit
from fedwatt_coordinator.privacy.budget import Budget, check_task, spending_of
from fedwatt_coordinator.privacy.totals import TOTALS_FILE, Totals, read_max_epsilon, read_totals
from fedwatt_coordinator.run.starting import earlier_mu
from fedwatt_coordinator.task.settings import Task
from fedwatt_privacy.accounting import epsilon_for, mu_for
from fedwatt_wire import FedwattError
from fedwatt_wire.files import lock_folder


def private(epsilon, **keys):
    return Task("bundle", privacy={"epsilon": epsilon}, **keys)


def together(*epsilons):
    return epsilon_for(math.sqrt(sum(mu_for(epsilon, 1e-5) ** 2 for epsilon in epsilons)), 1e-5)


def start_service(folder, max_epsilon=None):
    folder.mkdir(exist_ok=True)
    with closing(Totals(folder)) as totals:
        totals.start_service(max_epsilon)


@contextmanager
def served(folder, run, task):
    (folder / run).mkdir(exist_ok=True)
    with lock_folder(folder / run, "taken"), closing(Budget(folder, task, run, folder / run)) as budget:
        yield budget


def trains(budget, device):
    if budget.refusal(device):
        return False
    budget.charge(device)
    budget.save()
    return True


def test_runs_add_up_by_their_squares_and_a_resumed_run_is_charged_once(tmp_path):
    start_service(tmp_path, 3)
    for run in "one", "two", "one":
        with served(tmp_path, run, private(2)) as budget:
            assert trains(budget, "a")
    with served(tmp_path, "three", private(2)) as budget:
        assert f"epsilon to {together(2, 2, 2):.3g}, above the fleet's total of 3" in budget.refusal("a")
        assert trains(budget, "b")
    totals = read_totals(tmp_path)
    assert (totals["a"].epsilon, totals["a"].runs) == (pytest.approx(together(2, 2)), 2)
    assert (totals["b"].epsilon, totals["b"].delta) == (pytest.approx(2), 1e-5)


def test_a_hold_keeps_another_run_out_only_while_its_own_is_served(tmp_path):
    start_service(tmp_path, 2)
    with served(tmp_path, "second", private(2)) as second:
        with served(tmp_path, "first", private(2)) as first:
            assert not first.refusal("held")
            assert trains(first, "spent")
            assert "others" in second.refusal("held") and "this run would" in second.refusal("spent")
            assert not second.reconsidered()
        assert second.reconsidered() == {"held"}
        assert not second.refusal("held")
        with served(tmp_path, "first", private(2)) as resumed:
            assert resumed.refusal("held") and not resumed.refusal("spent")
    assert read_totals(tmp_path).keys() == {"spent"}


def test_runs_that_race_never_both_get_a_device(tmp_path):
    start_service(tmp_path, 2)
    devices = [f"d{number}" for number in range(40)]
    for run in "abc":
        (tmp_path / run).mkdir()

    def admitted(run):
        with closing(Budget(tmp_path, private(2), run, tmp_path / run)) as budget:
            return [device for device in devices if not budget.refusal(device)]

    with ExitStack() as locks, ThreadPoolExecutor(3) as pool:
        for run in "abc":
            locks.enter_context(lock_folder(tmp_path / run, "taken"))
        assert sorted(device for own in pool.map(admitted, "abc") for device in own) == sorted(devices)


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_starts_stops_and_sessions_overspends(tmp_path, seed):
    start_service(tmp_path, 3)
    rng, epsilons, running = Random(seed), {f"r{n}": 1 + n / 4 for n in range(6)}, {}
    spent = {device: set() for device in "abc"}
    for _ in range(60):
        run, device, step = rng.choice([*epsilons]), rng.choice("abc"), rng.random()
        if run not in running:
            stack = ExitStack()
            running[run] = stack, stack.enter_context(served(tmp_path, run, private(epsilons[run])))
        elif step < 0.2:
            running.pop(run)[0].close()
        elif step < 0.6:
            running[run][1].reconsidered()
            running[run][1].refusal(device)
        elif trains(running[run][1], device):
            spent[device].add(run)
    for stack, _ in running.values():
        stack.close()
    expected = {device: together(*map(epsilons.get, runs)) for device, runs in spent.items() if runs}
    assert {device: total.epsilon for device, total in read_totals(tmp_path).items()} == pytest.approx(expected)
    assert max(expected.values()) <= 3


def test_restoring_a_backup_forgets_nothing_that_was_spent_since(tmp_path):
    live, restored = tmp_path / "live", tmp_path / "restored"
    start_service(live, 2)
    shutil.copytree(live, restored)
    with served(live, "one", private(2)) as budget:
        assert trains(budget, "a")
    start_service(restored)
    with served(restored, "two", private(2)) as budget:
        assert budget.refusal("a")


def test_runs_without_noise_make_one_charge_which_a_restore_keeps(tmp_path):
    live, restored = tmp_path / "live", tmp_path / "restored"
    start_service(live)
    shutil.copytree(live, restored)
    for run in "one", "two":
        with served(live, run, Task("bundle")) as budget:
            assert trains(budget, "a")
    start_service(restored)
    assert read_totals(restored)["a"].unprotected == ("default",)
    with closing(Totals(restored)) as totals, totals.transaction() as db:
        assert db.execute("SELECT count(*) FROM charges").fetchone() == (1,)


def test_the_total_is_kept_until_it_is_lifted_and_training_without_noise_is_recorded(tmp_path):
    assert (read_max_epsilon(tmp_path), read_totals(tmp_path)) == (None, {})
    for given, kept in (4, 4), (None, 4), (math.inf, None):
        start_service(tmp_path, given)
        assert read_max_epsilon(tmp_path) == kept
    with served(tmp_path, "plain", Task("bundle", dataset="photos")) as budget:
        assert trains(budget, "a")
    total = read_totals(tmp_path)["a"]
    assert (total.runs, total.unprotected) == (0, ("photos",))


def test_a_damaged_account_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / TOTALS_FILE).write_bytes(b"damaged" * 100)
    for read in Totals, read_totals:
        with pytest.raises(FedwattError, match=r"privacy\.db.*restore"):
            read(tmp_path)


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (Task("bundle"), "without privacy.epsilon"),
        (Task("bundle", privacy={"masking": True}), "without privacy.epsilon"),
        (private(3.1), "lower privacy.epsilon"),
        (Task("bundle", privacy={"epsilon": 3, "delta": 0.01}), "lower privacy.epsilon"),
        (private(2, repeat={"every": "1d", "times": 3}), "lower repeat.times"),
    ],
)
def test_a_task_that_would_break_the_total_by_itself_is_refused(task, words):
    check_task(task, None)
    check_task(private(3), 3)
    with pytest.raises(FedwattError, match=words):
        check_task(task, 3)


def test_a_private_task_repeats_only_so_often_and_states_its_total():
    with pytest.raises(FedwattError, match=r"repeat\.times"):
        private(2, repeat={"every": "1d"})
    task, plain = private(2, repeat={"every": "1d", "times": 4}), Task("bundle")
    assert f"4 runs together spend epsilon {together(2, 2, 2, 2):.3g}" in spending_of(task, {})
    assert f"2 remaining runs together spend epsilon {together(2, 2):.3g}" in spending_of(task, {}, runs_done=2)
    assert "nothing bounds" in spending_of(plain, {"other": task})
    assert spending_of(plain, {"other": private(2, dataset="photos")}) is None


@pytest.mark.slow
def test_a_report_counts_the_runs_that_led_to_its_starting_weights(lab, tmp_path, mlp_bundle):
    keys, reports = {"stop": {"max_versions": 1}, "simulation": {"devices": 2}}, []
    for epsilon in 1, 2, 3:
        start = {"start_from": str(lab.run)} if lab.run else {}
        reports.append(lab.simulate(privacy={"epsilon": epsilon}, **keys, **start)["privacy"])
    totals = [report["epsilon_with_earlier_runs"] for report in reports]
    assert totals == [None, pytest.approx(together(1, 2)), pytest.approx(together(1, 2, 3))]
    assert f"together add at most epsilon {totals[2]:.3g}" in reports[2]["guarantee"]

    folder = ServiceFolder(tmp_path / "dir", create=True)  # which copies the weights
    entry = submit(folder, Task(mlp_bundle.folder, start_from=lab.run, privacy={"epsilon": 1}), "next")
    assert epsilon_for(earlier_mu(folder.task_of(entry)), 1e-5) == pytest.approx(totals[2])
