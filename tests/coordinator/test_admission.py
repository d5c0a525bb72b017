"""Enrolment codes, and the registrar's decisions. tests/system has them on a real broker."""

import base64
import json
import random
import textwrap
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwatt_coordinator.fleet import admission
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_wire import FedwattError
from fedwatt_wire.enrollment.code import CURVE, ECDSA, Code
from fedwatt_wire.enrollment.enrolling import request_for
from fedwatt_wire.enrollment.messages import Enroll, to_base64

DAY_S = 86400


def new_folder(path):
    folder = FleetFolder(path / "fleet")
    folder.init("default", ["server.example"], 8883, None)
    return folder


@pytest.fixture
def folder(tmp_path):
    return new_folder(tmp_path)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    return new_folder(tmp_path_factory.mktemp("codes")).issue_codes(["a"])["a"]


def enroll(folder, code, request):
    with folder.changing() as change:
        change.register, answer = admission.enroll(change.register, folder.authority(), code.user, request)
    return answer


def key_in(answer):
    return x509.load_der_x509_certificate(base64.b64decode(answer.grant.certificate)).public_key()


@pytest.mark.parametrize(
    "paste",
    [
        str.upper,
        "a: {}\r\n".format,
        "fedwatt1-a: {}".format,
        'fedwatt-agent enroll "{}"'.format,
        lambda text: "\n  ".join(textwrap.wrap(text, 7)),
        lambda text: "\n> ".join(textwrap.wrap(text, 60)),
        lambda text: " \\\n".join(textwrap.wrap(text, 60)),
        lambda text: "\u201c{}\u201d.".format(text.replace("-", "\u2013")),
        lambda text: json.dumps({"codes": {"a": text}, "expires_unix_s": 1800000000}),
        "a: {}\nEach code admits whoever uses it first. Then run `fedwatt-agent enroll CODE`.".format,
    ],
)
def test_a_code_may_be_pasted_in_many_ways(code, paste):
    assert Code.parse(paste(code.text())) == code


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 300), st.integers(0, 300), st.text(max_size=3) | st.text("abc234", max_size=3))
def test_an_edited_code_is_refused_or_means_the_same(code, start, length, inserted):
    text = code.text()
    try:
        assert Code.parse(text[:start] + inserted + text[start + length :]) == code
    except FedwattError as error:
        assert text[20:40] not in str(error)


def test_a_bad_code_is_refused_with_the_cause(code):
    text = code.text()
    causes = {
        f"a: {text}\nb: {text}": "more than one",
        text.replace("1-", "2-", 1): "upgrade",
        replace(code, name="../a").text(): "letters, digits",
        text[9:]: "starts with fedwatt1-",
        text[:9]: "characters are missing",
        text[:-1]: "characters are missing",
        f"{text[:50]}0{text[51:]}": "wrong or missing character",
        f"{text[:50]}{text[51:]} and so on": "wrong or missing character",
    }
    for pasted, cause in causes.items():
        with pytest.raises(FedwattError, match=cause):
            Code.parse(pasted)


def test_a_request_needs_the_code_and_a_p256_key(folder):
    code, other = folder.issue_codes(["a", "b"]).values()
    good = request_for(code, ec.generate_private_key(CURVE))
    der = base64.b64decode(good.signing_request)
    unsigned = der[:-1] + bytes([der[-1] ^ 1])
    bad = [
        request_for(other, ec.generate_private_key(CURVE)),
        request_for(code, ec.generate_private_key(ec.SECP384R1())),
    ]
    bad += [Enroll(to_base64(data), to_base64(code.key.sign(data, ECDSA))) for data in (b"", der[:50], unsigned)]
    for request in [*bad, replace(good, proof="")]:
        assert "signing request" in enroll(folder, code, request).refusal
    assert enroll(folder, code, good).grant


@pytest.mark.parametrize("seed", range(3))
def test_in_any_order_of_events_a_code_admits_one_key_and_only_while_it_is_live(folder, monkeypatch, seed):
    rng, keys = random.Random(seed), [ec.generate_private_key(CURVE) for _ in range(2)]
    issued, unused, holders = [], {}, {}  # every code; the unused code of each name; the key that used each live code
    for _ in range(60):
        name, event = rng.choice("ab"), rng.choice(["issue", "revoke", "use", "use", "use"])
        is_enrolled = any(code.name == name for code in holders)
        if event == "issue" and not is_enrolled:
            unused[name] = folder.issue_codes([name])[name]
            issued.append(unused[name])
        elif event == "revoke" and (is_enrolled or name in unused):
            folder.revoke([name])
            unused.pop(name, None)
            holders = {code: key for code, key in holders.items() if code.name != name}
        elif event == "use" and issued:
            code, key, is_late = rng.choice(issued[-3:]), rng.choice(keys), rng.random() < 0.3
            now_s = code.expires_unix_s - (0 if is_late else 1)
            monkeypatch.setattr(admission, "time", SimpleNamespace(time=lambda now_s=now_s: now_s))
            if unused.get(code.name) == code and not is_late:
                holders[unused.pop(code.name)] = key
            answer = enroll(folder, code, request_for(code, key))
            assert bool(answer.grant) == (holders.get(code) is key) != bool(answer.refusal)
            assert not answer.grant or key_in(answer) == key.public_key()
        assert folder.register().enrolled.keys() == {code.name for code in holders}
        assert folder.register().unused_codes.keys() == unused.keys()


@pytest.mark.parametrize(("days", "is_new"), [(0, False), (240, False), (245, True), (5000, True), (-3, True)])
def test_the_servers_clock_decides_when_a_certificate_is_replaced(folder, monkeypatch, days, is_new):
    code = folder.issue_codes(["a"])["a"]
    first = enroll(folder, code, request_for(code, ec.generate_private_key(CURVE)))
    monkeypatch.setattr(admission, "time", SimpleNamespace(time=lambda: time.time() + days * DAY_S))
    _, answer = admission.renew(folder.register(), folder.authority(), first.grant.renewal.user)
    assert (answer.grant.certificate != first.grant.certificate) == is_new
    assert key_in(answer) == key_in(first)
    folder.revoke(["a"])
    assert "revoked" in admission.renew(folder.register(), folder.authority(), first.grant.renewal.user)[1].refusal


def test_a_fleet_keeps_format_1_until_its_first_code_and_init_keeps_the_codes(folder, tmp_path):
    [path] = folder.enroll(["a"], tmp_path).values()
    stored = json.loads(folder.register_file.read_text())
    assert stored.keys() == {"name", "hosts", "port", "wss_port", "members", "format"} and stored["format"] == 1
    assert stored["members"][0].keys() == {"name", "user", "serial", "is_revoked"}
    header = json.loads(path.read_text().splitlines()[0])
    assert header["format"] == 1 and "renewal" not in header

    folder.issue_codes(["b", "c"])
    folder.enroll(["c"], tmp_path)
    register = folder.init("default", ["elsewhere.example"], 8883, None)
    assert (register.format, list(register.enrolled), list(register.unused_codes)) == (2, ["a", "c"], ["b"])
