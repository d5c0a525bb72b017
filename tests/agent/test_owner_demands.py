import shutil
from contextlib import closing
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from fedwatt_agent import session
from fedwatt_agent.privacy.account import Account
from fedwatt_agent.privacy.demands import Demands, OwnerDeclinedError
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.worker import Worker
from fedwatt_privacy.accounting import epsilon_for, mu_for
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import LocalConfig, Log, Offer, Personalisation, PersonalScores, Release, Score, Usage
from fedwatt_wire.privacy import Masking, Mechanism, Terms
from tests.support.samples import BLOB, DEVICE, assign, blobs

KEEPERS = tuple(f"k{digit}:{digit * 64}" for digit in "abc")
MU = mu_for(2, 1e-5)
NOISY = Terms(1, Mechanism(2**0.5 / MU, 20, 2, 5))  # epsilon 2


def work(terms, version=0, run="run", **more):
    return replace(assign(f"{run}-{version}", run), privacy=terms, version=version, recipe=LocalConfig(steps=5), **more)


def masked(keepers=KEEPERS, min_devices=5):
    return Terms(masking=Masking(keepers, min_devices, 9, 1))


@pytest.mark.parametrize(
    ("demands", "terms", "words"),
    [
        (Demands(max_epsilon=8), None, "differential privacy"),
        (Demands(max_epsilon=8), masked(), "differential privacy"),
        (Demands(KEEPERS[:1]), NOISY, "privacy.masking"),
        (Demands(min_devices=3), None, "privacy.masking"),
        (Demands(KEEPERS[:2]), masked((KEEPERS[0], f"kb:{'0' * 64}")), KEEPERS[1]),
        (Demands(min_devices=6), masked(), "at least 6"),
    ],
)
def test_work_that_lacks_what_the_owner_pinned_is_declined(demands, terms, words):
    for each in work(terms), replace(work(terms), only_scores=True):
        with pytest.raises(OwnerDeclinedError, match=words):
            demands.check(each)
    demands.check(replace(work(terms), final="tag"))  # keeping the final model uses no data


def test_more_keepers_and_larger_sums_than_were_pinned_are_fine():
    assert Demands((KEEPERS[1].upper(),), 4).check(work(masked())) is None


def test_training_that_would_show_the_number_of_rows_is_declined_without_any_pin():
    by_epochs = Personalisation(fine_tuning=LocalConfig(), uses_data=True)
    recipes = LocalConfig(epochs=1), LocalConfig(steps=5, holdout=0.6)
    for each in (
        *(replace(work(NOISY), recipe=recipe) for recipe in recipes),
        work(NOISY, final="a", personal=by_epochs),
    ):
        with pytest.raises(OwnerDeclinedError, match="how many rows"):
            Demands().check(each)


def test_buffers_that_clipping_would_not_cover_are_declined_before_the_download(tmp_path, awkward_bundle):
    cache, manifest, (x, y) = Cache(tmp_path / "cache"), awkward_bundle.manifest, blobs(40, 0)
    shutil.copy(awkward_bundle.folder / "manifest.json", cache.path(awkward_bundle.manifest_blob))
    np.savez(tmp_path / "a.npz", x=x, y=y)
    shared = work(NOISY, manifest=awkward_bundle.manifest_blob)
    buffers = tuple(range(len(manifest.parameters), len(manifest.weights)))
    with closing(Worker("a", tmp_path / "a.npz", cache, tmp_path, RuntimeSelection(1, "onnx", "cpu"), 8, {})) as worker:
        for each in shared, replace(shared, personal=Personalisation(buffers[1:])):
            with pytest.raises(OwnerDeclinedError, match="cannot cover buffers"):
                worker.screen(each)
        worker.screen(replace(shared, personal=Personalisation(buffers)))
        worker.screen(replace(shared, privacy=masked()))


def take(folder, max_epsilon, assignment):
    """Check and charge one update, in an agent that has just started."""
    account = Account(folder, max_epsilon)
    account.check(assignment)
    account.charge(assignment)
    return account


def test_runs_add_up_by_the_squares_of_mu_until_the_total_is_reached(tmp_path):
    assert take(tmp_path, 3, work(NOISY)).epsilon == pytest.approx(2)
    assert take(tmp_path, 3, work(NOISY, 5)).epsilon == pytest.approx(2)
    assert take(tmp_path, 3, work(NOISY, run="second")).epsilon == pytest.approx(epsilon_for(2**0.5 * MU, 1e-5))
    for another in work(NOISY, run="third"), work(replace(NOISY, clip_norm=2)):
        with pytest.raises(OwnerDeclinedError, match=r"would bring its epsilon to 3\.7") as declined:
            take(tmp_path, 3, another)
        assert declined.value.is_lasting


@pytest.mark.parametrize(
    ("versions", "is_lasting"), [([3, 7], False), ([9, 2], False), ([4, 4], False), ([0, 5, 10], True)]
)
def test_an_update_beyond_the_runs_own_limits_costs_the_run_again(tmp_path, versions, is_lasting):
    for version in versions[:-1]:
        take(tmp_path, 2, work(NOISY, version))
    with pytest.raises(OwnerDeclinedError, match="limits on participation") as declined:
        take(tmp_path, 2, work(NOISY, versions[-1]))
    assert declined.value.is_lasting == is_lasting
    assert take(tmp_path, None, work(NOISY, versions[-1])).epsilon == pytest.approx(epsilon_for(2 * MU, 1e-5))


def test_an_update_that_never_entered_a_version_is_taken_back(tmp_path):
    for version, participations in (0, 0), (1, 0), (1, 0), (6, 1), (9, 1):
        assert take(tmp_path, 2, work(NOISY, version, participations=participations)).epsilon == pytest.approx(2)
    for version, participations in (15, 2), (7, 1):  # a third update, and a run that has gone back
        with pytest.raises(OwnerDeclinedError, match="limits on participation"):
            take(tmp_path, 2, work(NOISY, version, participations=participations))


def test_a_damaged_account_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "privacy.json").write_text("{")
    with pytest.raises(FedwattError, match="restore it"):
        Account(tmp_path)


def test_under_privacy_terms_no_figure_from_the_data_is_sent_or_stored():
    logic, usage = session.SessionLogic(DEVICE, [], Random(0)), Usage(cpu_s=2, examples=9, steps=3, batched=9, loss=0.5)
    trained = session.Trained(BLOB, 77, Score(9, 4, 0.3), PersonalScores(undone="worse"))
    happenings = work(NOISY), session.Downloaded(), session.Metered(usage), trained, Release("run-0", "received")
    actions = [action for event in happenings for action in logic.handle(event, 0)]
    sent = [action.message for action in actions if isinstance(action, session.Send)]
    assert sent == [Offer("run-0", BLOB), Log("run", "run-0", DEVICE, Usage(cpu_s=2), "completed")]
    assert {action.log.usage.loss for action in actions if isinstance(action, session.Record)} == {None}
    assert [action.log.usage.loss for action in actions if isinstance(action, session.Halt)] == [0.5]  # for its owner


def test_the_fleets_total_binds_a_device_whose_owner_has_pinned_none_or_a_higher_one(tmp_path):
    take(tmp_path, None, work(NOISY, max_epsilon=2))
    for pinned, fleet, words in (None, 2, "the fleet's total of 2"), (8, 2, "the fleet's"), (2, 8, "its owner's"):
        with pytest.raises(OwnerDeclinedError, match=words):
            take(tmp_path, pinned, work(NOISY, run="second", max_epsilon=fleet))
