import os
from dataclasses import replace

import numpy as np
import pytest

from fedwatt_coordinator.fleet.authority import Authority
from fedwatt_coordinator.keeper import folder as keeper_folder
from fedwatt_coordinator.keeper.folder import KeeperFolder
from fedwatt_coordinator.keeper.rules import RefusedError
from fedwatt_privacy.tickets import Signer
from fedwatt_wire import FedwattError
from fedwatt_wire.keepers import Findings
from fedwatt_wire.privacy import Mechanism, Ticket
from fedwatt_wire.schema import from_json
from tests.support.masking import MaskedRun, model


@pytest.fixture
def run(tmp_path):
    return MaskedRun(tmp_path, model((10,)))


def entries(run, names, version=0, **options):
    return [run.upload(name, version, **options)[0] for name in names]


def faults(run, version, given):
    return from_json(run.ask(run.request(version, given, "check")), Findings).faults


def refuses(run, words, request):
    with pytest.raises(RefusedError, match=words):
        run.ask(request)


def test_a_small_set_is_refused_however_it_is_padded_or_described(run):
    a, b = entries(run, "ab")
    refuses(run, "has 2 devices, and the least is 3", run.request(1, [a, b]))
    refuses(run, "another update in the set", run.request(1, [a, b, a]))
    refuses(run, "another update in the set", run.request(1, [a, b, *entries(run, "a", session="again")]))
    refuses(run, "does not open", run.request(1, [a, b, replace(a, device="c")]))
    lowered = replace(run.terms, masking=replace(run.terms.masking, min_devices=2))
    refuses(run, "at least 3 devices", replace(run.request(1, [a, b]), terms=lowered))
    refuses(run, "the most is 5", run.request(1, entries(run, "abcdef")))
    assert run.ask(run.request(1, entries(run, "abc")))  # no refusal has used anything up


def test_a_ticket_is_released_once_and_the_same_request_gets_the_same_answer(run):
    first = entries(run, "abc")
    answer = run.ask(run.request(1, first))
    assert run.ask(run.request(1, first)) == answer
    refuses(run, "already released version 1", run.request(1, [*first, *entries(run, "d")]))
    refuses(run, "used before", run.request(2, first))
    refuses(run, "used before", run.request(2, [first[0], *entries(run, "de")]))
    # The same weights and seed would give the same update, which a second set could then cancel.
    refuses(run, "used before", run.request(2, [*entries(run, "a", session="again"), *entries(run, "de")]))
    assert run.ask(run.request(2, [*entries(run, "a", 1), *entries(run, "de")])) != answer
    refuses(run, "already released version 2", run.request(1, first))


@pytest.mark.parametrize("change", [{"run": "other"}, {"words": 9}, {"manifest": "cd" * 32}])
def test_a_ticket_is_no_good_in_another_run(run, change):
    refuses(run, "does not open", replace(run.request(1, entries(run, "abc")), **change))


def test_a_check_names_each_bad_ticket_and_commits_nothing(run):
    a, b, c, d, e = entries(run, "abcde")
    bad = [replace(c, ticket=Ticket(())), replace(d, session="moved"), replace(e, ticket=Ticket(("QQ", "QQ")))]
    assert faults(run, 1, [a, b, *bad]) == dict.fromkeys(["c-0", "moved", "e-0"], "its ticket does not open")
    assert run.ask(run.request(1, [a, b, c]))


def test_devices_that_were_given_different_weights_are_not_summed(run):
    refuses(run, "different weights", run.request(1, [*entries(run, "ab"), *entries(run, "c", weights="cd" * 32)]))


def test_with_an_authority_only_tickets_signed_by_their_own_enrolled_device_count(tmp_path):
    authority, stranger = Authority.create("fleet"), Authority.create("fleet")
    run, long_name = MaskedRun(tmp_path, model((10,)), authority=authority.certificate, max_devices=9), "x" * 47
    own, shared = (Signer.parse(authority.issue(f"{name}-0123").pem()) for name in ("a", long_name))
    given = [
        *entries(run, "a", signer=own),
        *entries(run, "b"),
        *entries(run, "c", signer=Signer.parse(stranger.issue("c-0123").pem())),
        *entries(run, "d", signer=own),
        *entries(run, [f"{long_name}1", f"{long_name}2"], signer=shared),
    ]
    assert faults(run, 1, given) == {
        "b-0": "its ticket is not signed by an enrolled device",
        "c-0": "its ticket is not signed by an enrolled device",
        "d-0": "its ticket is signed by another device",
        f"{long_name}2-0": "its device has another update in the set",
    }


def test_keepers_enforce_the_limits_of_differential_privacy(tmp_path):
    run = MaskedRun(tmp_path, model((10,)), Mechanism(1, 6, 2, 2), clip_norm=1)
    run.ask(run.request(1, entries(run, "abc")))
    refuses(run, "too recent", run.request(2, entries(run, "ade", 1)))
    run.ask(run.request(3, entries(run, "abc", 2)))
    refuses(run, "2 times, which is the limit", run.request(6, entries(run, "ade", 5)))
    refuses(run, "spent its privacy budget", run.request(7, entries(run, "def", 6)))
    louder = replace(run.terms, mechanism=Mechanism(1, 6, 3, 2))
    refuses(run, "does not open", replace(run.request(6, entries(run, "ade", 5)), terms=louder))


def test_sending_other_tensors_does_not_give_a_run_fresh_limits(tmp_path):
    whole, part = (MaskedRun(tmp_path, model((size,)), Mechanism(1, 6, 1, 1), clip_norm=1) for size in (10, 9))
    whole.ask(whole.request(1, entries(whole, "abc")))
    refuses(part, "already released", part.request(1, entries(part, "abc")))
    refuses(part, "which is the limit", part.request(2, entries(part, "abc", 1)))


@pytest.fixture
def noisy(tmp_path):
    return MaskedRun(tmp_path, model((40_000,)), Mechanism(3, 4, 4, 1, (0.9,), (0.6,)), clip_norm=1)


def noise_of(run, version):
    return run.unmasked(version, [run.upload(name, version - 1) for name in "abc"]).view(np.int32) / 2**20


def test_each_keeper_adds_the_full_correlated_noise_across_restarts_and_erases_it_at_the_end(noisy):
    first, second, after_gap = (noise_of(noisy, version) for version in (1, 2, 4))
    fresh = np.array([first, second + 0.6 * first, after_gap])
    assert np.cov(fresh) == pytest.approx(2 * 3**2 * np.eye(3), abs=0.8)
    assert [path.stat().st_size for path in noisy.folders[0].rglob("*.noise")] == [0]


def test_a_crash_before_the_commit_leaves_the_version_open_and_the_buffers_whole(noisy, monkeypatch):
    first, write = noise_of(noisy, 1), keeper_folder.write_atomically

    def dying(path, *arguments):
        if path.suffix == ".json":
            raise KeyboardInterrupt
        write(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(keeper_folder, "write_atomically", dying)
        noise_of(noisy, 2)
    assert (noise_of(noisy, 2) + 0.6 * first).var() == pytest.approx(18, 0.05)


def test_the_buffers_of_an_idle_run_are_erased_but_its_tickets_stay_used(noisy):
    given = entries(noisy, "abc")
    answer, folder = noisy.ask(noisy.request(1, given)), noisy.folders[0]
    KeeperFolder(folder).erase_old_buffers()
    assert list(folder.rglob("*.noise"))
    os.utime(next(folder.rglob("releases.json")), (0, 0))
    KeeperFolder(folder).erase_old_buffers()
    assert not list(folder.rglob("*.noise"))
    assert noisy.ask(noisy.request(1, given)) == answer
    refuses(noisy, "used before", noisy.request(2, given))


def test_a_lost_key_or_a_damaged_record_stops_the_keeper_instead_of_starting_afresh(run):
    request = run.request(1, entries(run, "abc"))
    run.ask(request)
    next(run.folders[0].rglob("releases.json")).write_text("{")
    with pytest.raises(FedwattError, match=r"releases\.json: not JSON"):
        run.ask(request)
    (run.folders[0] / "key.pem").unlink()
    with pytest.raises(FedwattError, match="missing or damaged"):
        KeeperFolder(run.folders[0]).key()
