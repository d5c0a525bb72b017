"""Links and invitations in a fleet's register, and the commands that manage them. No server runs."""

import json
import re
import time
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
import zxingcpp
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwatt.cli.commands import main
from fedwatt.cli.links import parse_until
from fedwatt_coordinator.fleet import enrolling
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.links import Browsers, Refusal
from fedwatt_coordinator.fleet.page import Page, checked_url
from fedwatt_coordinator.fleet.register import Register
from fedwatt_coordinator.gateway.certificate import trial_certificate
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import NAME
from fedwatt_wire.schema import from_json, to_json
from tests.support.gateway import code_of

EMPTY = Register("default", ("localhost",), 8883, None)
LATER_S = 2**40


def reason(action, *arguments):
    with pytest.raises(Refusal) as caught:
        action(*arguments)
    return caught.value.reason


@pytest.fixture
def fedwatt(tmp_path, monkeypatch):
    """Runs a command in a new fleet's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedwatt_common.logs.to_stderr", lambda *_: None)

    def run(*arguments, status=0, charset="utf-8", **options):
        result = CliRunner(charset).invoke(main, arguments, catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    run("init", "--host", "localhost")
    run.folder = FleetFolder(tmp_path / "fleet")
    return run


def join(folder, link, password="p"):
    with folder.changing() as change:
        browsers = Browsers(change.register)
        member = browsers.admit(code_of(link), password, time.time())
        change.register = browsers.register
    return member


@settings(max_examples=60)
@given(
    st.sampled_from(["a", "x" * 64]),
    st.integers(1, 4),
    st.lists(st.tuples(st.sampled_from(["join", "join", "leave", "reload"]), st.sampled_from("pqrstu")), max_size=20),
)
def test_an_invitation_admits_its_number_under_distinct_names_and_repeats_its_answers(name, devices, steps):
    register, _ = enrolling.with_links(EMPTY, ["a-2"], None, LATER_S)
    register, links = enrolling.with_links(register, [name], devices, LATER_S)
    browsers, code, admitted, left = Browsers(register), code_of(links[name]), {}, set()
    for step, password in steps:
        if step == "reload":
            browsers = Browsers(from_json(to_json(browsers.register), Register))
        elif step == "leave" and password in admitted:
            browsers = Browsers(browsers.register.revoking([admitted[password].user]))
            left.add(password)
        elif password in left:
            assert reason(browsers.admit, code, password, 0) == "revoked"
            assert reason(browsers.log_in, admitted[password].user, password) == "revoked"
        elif password in admitted:
            assert browsers.admit(code, password, LATER_S) == admitted[password]
            assert browsers.log_in(admitted[password].user, password) == admitted[password]
            assert reason(browsers.log_in, admitted[password].user, "wrong") == "unknown"
        elif len(admitted) == devices:
            assert reason(browsers.admit, code, password, 0) == "full"
        else:
            assert reason(browsers.admit, code, password, LATER_S) == "expired"
            admitted[password] = browsers.admit(code, password, 0)
    names = [member.name for member in browsers.register.members]
    assert len(set(names)) == len(names) == len(admitted) <= devices
    assert all(map(NAME.holds, names)) and "a-2" not in names


def test_a_code_survives_pasting_and_a_device_with_a_certificate_has_no_password(fedwatt):
    fedwatt("enroll", "jetson")
    code = code_of(fedwatt("enroll", "a", "--link", "--json")["links"]["a"])
    browsers = Browsers(register := fedwatt.folder.register())
    for typed in code.upper(), f" {code[:9]}\r\n {code[9:]}.", f"{code[:9]}%20{code[9:]})":
        assert browsers.look_up(typed, None, 0).name == "a"
    for typed in code[:-1], "", "\ud800":
        assert reason(browsers.look_up, typed, None, 0) == "unknown"
    assert reason(browsers.log_in, register.enrolled["jetson"].user, "") == "unknown"


def decode_qr(output):
    """Paint the output's coloured characters as a terminal would, and read the QR code in them."""
    rows = []
    for line in output.splitlines():
        if cells := re.fullmatch(r"\x1b\[38;5;231m\x1b\[48;5;16m(.*)\x1b\[0m", line):
            rows += [[cell in inked for cell in cells[1]] for inked in ("█▀", "█▄")]
        elif backgrounds := re.findall(r"\x1b\[48;5;(\d+)m  ", line):
            rows.append([colour == "231" for colour in backgrounds])
    is_light = np.array(rows)
    assert is_light[:4].all() and is_light[-4:].all() and is_light[:, :4].all() and is_light[:, -4:].all()
    for surround in 0, 1:  # a dark terminal, and a light one
        image = np.kron(np.pad(is_light, 6, constant_values=surround), np.full((4, 4), 255)).astype(np.uint8)
        yield zxingcpp.read_barcode(image, try_invert=False).text


@pytest.mark.parametrize("charset", ["utf-8", "latin-1"])
def test_the_qr_code_holds_the_link_on_any_terminal(fedwatt, charset):
    fedwatt("init", "--page-url", "Train.Example.org/lab")
    output = fedwatt("enroll", "a", "--link", color=True, charset=charset)
    [link] = re.findall(r"^a: (https://train\.example\.org/lab/#\w+)$", output, re.MULTILINE)
    assert list(decode_qr(output)) == [link, link]


def test_a_first_link_is_for_localhost_and_raises_the_format_for_good(fedwatt):
    before = json.loads(fedwatt.folder.register_file.read_text())
    assert before["format"] == 1 and not {"page", "links"} & before.keys()
    output = fedwatt("enroll", "a", "--link")
    assert "a: http://localhost:8480/#" in output and "fedwatt init --page-url https://HOST" in output
    fedwatt("enroll", "b", "--code")
    fedwatt("init", "--page-port", "0")
    assert fedwatt.folder.register().format == 3 and fedwatt("status", "--json")["page"] is None


def test_a_link_with_a_dataset_or_tags_raises_the_format_again(fedwatt):
    assert "--dataset" in fedwatt("enroll", "a", "--link", "--dataset", "my photos", status=1)
    assert "for links" in fedwatt("enroll", "a", "--tag", "lab", status=2)
    fedwatt("enroll", "a", "--link", "--dataset", " Photos", "--tag", "Lab, east")
    register = fedwatt.folder.register()
    assert (register.format, register.links[0].dataset, register.links[0].tags) == (4, "photos", ("east", "lab"))


def test_status_and_revoke_know_links_invitations_and_browsers(fedwatt):
    links = fedwatt("enroll", "used", "unused", "replaced", "--link", "--json")["links"]
    links |= fedwatt("enroll", "hall", "--link", "--devices", "3", "--json")["links"]
    fedwatt("enroll", "replaced")
    members = [join(fedwatt.folder, links[name], "secret" * 4) for name in ("used", "hall")]
    status = fedwatt("status", "--json")
    assert status["browsers"] == ["hall-1", "used"] and [*status["link_expires_unix_s"]] == ["unused"]
    assert status["invitations"]["hall"]["joined"] == 1
    assert re.search(r"used \(browser\).*unused's link is unused.*admitted 1 of 3", fedwatt("status"), re.DOTALL)
    assert "open invitation" in fedwatt("enroll", "hall", "--link", status=1)
    assert "enrolled already" in fedwatt("enroll", "used", "--link", status=1)
    assert reason(join, fedwatt.folder, links["used"]) == "used"

    assert "--joined" in fedwatt("revoke", "used", "unused", "hall")
    assert {reason(join, fedwatt.folder, link) for link in links.values()} == {"revoked"}
    assert fedwatt("status", "--json")["enrolled"] == ["hall-1", "replaced"]
    assert fedwatt("revoke", "hall", "--joined", "--json")["revoked"] == ["hall", "hall-1"]
    stored = b"".join(path.read_bytes() for path in fedwatt.folder.path.rglob("*") if path.is_file())
    assert not any(secret.encode() in stored for secret in ("secret" * 4, *map(code_of, links.values())))
    assert not any(member.user in (fedwatt.folder.broker_folder / "access.acl").read_text() for member in members)
    again = fedwatt("enroll", "hall", "--link", "--devices", "1", "--json")["links"]["hall"]
    assert join(fedwatt.folder, again).name == "hall-2"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("enroll a --link --code", "need no --code"),
        ("enroll a --devices 2", "add --link"),
        ("enroll a --link --devices 0", "from 1 to 10,000"),
        ("enroll a --link --valid-hours nan", "--valid-hours must be"),
        ("enroll a --link --until tomorrow", "not a time"),
        ("enroll a --link --until 2001-01-01", "next 90 days"),
        ("enroll a --link --until 9999-12-31", "not a time"),
        ("enroll a/b --link", "cannot be used"),
        ("init --page-url http://example.org", "must start with https://"),
        ("init --page-url https://user:secret@example.org", "no user"),
        ("init --page-url https://example.org/a/../b", "plain path"),
        ("init --page-url https://0.0.0.0", "bad scheme, host or port"),
        ("init --page-url https://example.org:x", "bad scheme, host or port"),
        ("init --page-url https://[", "bad scheme, host or port"),
        ("init --page-port 8883", "the broker has port 8883"),
        ("init --page-port 0 --operator Lab", "turns the page off"),
        ("init --page-key key.pem", "add --page-cert"),
        ("init --page-cert cert.pem", "add --page-url"),
        ("init --page-url example.org --page-cert cert.pem", "No such file"),
        ("init --page-url example.org --page-cert fleet/fleet.json", "not a certificate"),
        ("init --operator \x1b[2J", "printable"),
    ],
)
def test_bad_options_get_one_message_and_change_nothing(fedwatt, arguments, message):
    before = fedwatt.folder.register_file.read_bytes()
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert result.exit_code and message in result.output and "secret" not in result.output
    assert fedwatt.folder.register_file.read_bytes() == before


def test_init_changes_only_the_pages_options_that_are_given(fedwatt, tmp_path):
    (tmp_path / "both.pem").write_bytes(trial_certificate(["example.org"]))
    assert fedwatt("init", "--page-port", "9000", "--json")["page"]["url"] == "http://localhost:9000/"
    fedwatt("init", "--page-url", "https://example.org", "--operator", " Example\n Lab ")
    assert fedwatt.folder.register().page.address == ("127.0.0.1", 9000)
    fedwatt("init", "--page-cert", "both.pem")
    fedwatt("init", "--port", "8884")
    page = fedwatt.folder.register().page
    assert (page.operator, page.certificate, page.address) == ("Example Lab", str(tmp_path / "both.pem"), ("", 9000))
    assert "at http://127.0.0.1:9000" in fedwatt("init", "--page-cert", "none")


@pytest.mark.parametrize("url", ["https://example.org/", "http://example.org/", "http://localhost:1/"])
def test_plain_http_is_only_ever_on_loopback(url):
    assert Page(url, host="0.0.0.0").address[0] == "127.0.0.1"


def test_an_address_without_a_scheme_is_https_unless_it_is_this_machines():
    assert checked_url("example.org:9000") == "https://example.org:9000/"
    assert checked_url("LocalHost:9000") == "http://localhost:9000/"


@given(st.text("htps:/[]@#?.%ab1 é\n", max_size=20))
def test_any_typed_url_is_refused_or_has_one_normal_form(typed):
    try:
        url = checked_url(typed)
    except FedwattError:
        return
    assert checked_url(url) == url and url.isascii() and url.endswith("/")


def test_until_takes_dates_and_zones():
    day = (datetime.now(timezone.utc) + timedelta(days=3)).replace(hour=0, minute=0, second=0, microsecond=0)
    date = day.date().isoformat()
    assert parse_until(f" {date}  9:30 utc") == parse_until(f"{date}T11:30+02:00") == day.timestamp() + 9.5 * 3600
    assert parse_until(date) == parse_until(f"{date} 23:59") + 60
