"""An account's totals, groups and outputs, against the report and against sums of the session logs."""

import csv
import io
import json
import random
import re
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import date, datetime, timezone

import lxml.html
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import fedwatt
from fedwatt.cli.commands import main
from fedwatt_coordinator.account.period import Period, span_of
from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.report import summarise
from fedwatt_power import find_country
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import Power, Usage
from tests.support.ledgers import HOUR_S, KWH_J, ledger, unix_s

BY = "month", "country", "device", "run"


def run_command(*arguments):
    return CliRunner().invoke(main, ["account", *map(str, arguments)], catch_exceptions=False)


def kwh_by(account):
    return {group[account["by"]]: pytest.approx(group["energy_j"] / KWH_J) for group in account["groups"]}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Two runs across the new year, with every basis, an unknown country, lost logs and a time series."""
    folder, rng = tmp_path_factory.mktemp("mixed"), random.Random(1)
    midnight_s = unix_s("2026-01-01")
    (folder / "grid.csv").write_text(f"time,country,g_per_kwh\n{midnight_s - 3600},DE,100\n{midnight_s},DE,700\n")
    guessed = Power((1, 2, 3), 0.5, 1, "imputed", "imputed", (0.5, 2), (0.3, 3))
    for name, carbon in ("a", {"server_country": "SE"}), ("b", {"intensity": (str(folder / "grid.csv"),)}):
        with ledger(folder / name, server_cpu_s=5000, **carbon) as run:
            for _ in range(60):
                device = rng.randrange(6)
                usage = Usage(
                    **{key: rng.uniform(1, 600) for key in ("download_s", "compute_s", "upload_s", "cpu_s")},
                    download_bytes=rng.randrange(10**8),
                    upload_bytes=rng.randrange(10**8),
                    measured_compute_j=rng.choice([None, 900.0]),
                )
                run.session(
                    f"d{device}",
                    midnight_s + rng.uniform(-7200, 7200),
                    usage=usage,
                    ending=rng.choice(["completed", "completed", None]),
                    country=["DE", "NA", None][device % 3],
                    **({"power": guessed} if device > 2 else {}),
                )
    return [folder / "a", folder / "b"]


def test_one_run_equals_its_report(mixed):
    for run in mixed:
        account, report = fedwatt.account(run), summarise(run)
        for key in "energy_j", "energy_range_j", "co2e_range_g":
            assert account[key] == pytest.approx(report[key], rel=1e-12)
        for key in "total", "server":
            assert account["co2e_g"][key] == pytest.approx(report["co2e_g"][key], rel=1e-12)
        assert account["sessions"] == {key: report["sessions"][key] for key in ("total", "imputed")}
        for basis, joules in report["device_energy_by_basis_j"].items():
            assert account["energy_by_basis_j"][basis] == pytest.approx(joules)
        for parts, whole in ("energy_range_by_part_j", "energy_range_j"), ("co2e_range_by_part_g", "co2e_range_g"):
            assert list(map(sum, zip(*account[parts].values(), strict=True))) == pytest.approx(report[whole])
        assert sum(account["energy_by_basis_j"].values()) == pytest.approx(account["energy_j"])


def from_logs(runs, by, folder, start="0", end="9"):
    """Sum the session logs, with nothing of the account's code."""
    joules, grams = Counter(), Counter()
    for run in runs:
        summarise(run, folder / f"{run.name}.csv")
        for row in csv.DictReader((folder / f"{run.name}.csv").read_text().splitlines()):
            day = datetime.fromtimestamp(float(row["started_unix_s"]), timezone.utc).date().isoformat()
            if not start <= day <= end:
                continue
            shared = {"month": day[:7], "run": run.name}
            device = (shared | {"country": row["country"] or None, "device": row["device"]})[by]
            server = (shared | {"country": row["server_country"] or None, "device": "(server)"})[by]
            server_j = float(row["server_cpu_share_s"]) * float(row["server_core_w"]) * float(row["server_pue"])
            joules.update({device: float(row["energy_j"])})
            grams.update({device: float(row["co2e_g"])})
            joules.update({server: server_j})
            grams.update({server: server_j / KWH_J * find_country(row["server_country"] or "ZZ").g_per_kwh})
    return dict(joules), dict(grams)


@pytest.mark.parametrize("by", BY)
@pytest.mark.parametrize("period", [{}, {"end": "2025-12-31"}, {"start": "2026-01-01"}])
def test_groups_equal_a_sum_of_the_session_logs(mixed, tmp_path, by, period):
    account = fedwatt.account(mixed, by=by, **period)
    joules, grams = from_logs(mixed, by, tmp_path, **period)
    assert {group[by]: group["energy_j"] for group in account["groups"]} == pytest.approx(joules, rel=1e-12)
    assert {group[by]: group["co2e_g"]["total"] for group in account["groups"]} == pytest.approx(grams, rel=1e-12)
    assert account["energy_j"] == pytest.approx(sum(joules.values()), rel=1e-12)
    assert account["co2e_g"]["total"] == pytest.approx(sum(grams.values()), rel=1e-12)
    standby_j = sum(group["standby"]["energy_j"] for group in account["groups"])
    assert account["standby"]["energy_j"] == pytest.approx(standby_j)


def test_simulations_across_a_month_s_end_equal_their_logs(lab, tmp_path):
    for name, start in ("first", "2026-11-30T23:59:45"), ("second", "2026-12-01T00:59:50+01:00"):
        lab.simulate(name, simulation={"devices": 6, "start": start, "countries": ["FR", "IN"], "step_overhead_s": 1})
    runs = [tmp_path / "first", tmp_path / "second"]
    account, (joules, grams) = fedwatt.account(runs), from_logs(runs, "month", tmp_path)
    assert list(joules) == ["2026-11", "2026-12"]
    assert [group["energy_j"] for group in account["groups"]] == pytest.approx(list(joules.values()))
    assert [group["co2e_g"]["total"] for group in account["groups"]] == pytest.approx(list(grams.values()))
    assert account["simulated"]
    assert fedwatt.account(runs, sci_unit="version")["sci"]["count"] == 6


def test_a_feed_keeps_its_label_and_is_credited(tmp_path):
    with ledger(tmp_path) as made:
        made.session("d", "2026-03-01")
    with closing(sqlite3.connect(tmp_path / "run.db")) as db, db:
        db.execute("UPDATE sessions SET from_series = 1, intensity_source = 'NESO forecast'")
    account = fedwatt.account(tmp_path)
    assert list(account["by_intensity"]) == ["NESO forecast"]
    assert any("NESO (CC BY 4.0; direct CO2 only)" in note for note in account["notes"])


def test_each_gram_says_where_its_intensity_came_from(mixed):
    sources = fedwatt.account(mixed)["by_intensity"]
    assert set(sources) == {"time series", "country's yearly mean", "world's yearly mean"}
    assert sum(each["co2e_g"] for each in sources.values()) == pytest.approx(fedwatt.account(mixed)["co2e_g"]["total"])


@pytest.fixture
def run(tmp_path):
    """1 kWh that starts in December's last second, 2 kWh in January's first, and 4 kWh in February."""
    with ledger(tmp_path / "run") as made:
        for hours, start in (1, "2025-12-31T23:59:59"), (2, "2026-01-01T00:00:00"), (4, "2026-02-13T12:00:00"):
            made.session(f"d{hours}", start, hours * HOUR_S)
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("start", "end", "kwh"),
    [
        (None, "2025-12-31", 1),
        ("2025", "2025", 1),
        ("2026", None, 6),
        ("2026-01", "2026-01", 2),
        ("Jan 2026", "2/2026", 6),
        ("2026-Q1", "q1 2026", 6),
        ("13/02/2026", "13.2.2026", 4),
        ("13 Feb 2026", "20260213", 4),
        (date(2026, 1, 1), date(2026, 2, 12), 2),
        (None, "2026-01-01T00:00:00Z", 1),
        ("2026-01-01T00:59+01:00", "2026-02-13 12:00", 3),
    ],
)
def test_a_period_includes_the_whole_of_its_last_day_month_or_year(run, start, end, kwh):
    assert fedwatt.account(run, start, end)["energy_j"] == pytest.approx(kwh * KWH_J)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--from", "01/02/2026"], "day or the month.*--dates"),
        (["--to", "2026-13"], "--to '2026-13' is not a date"),
        (["--to", "2026-02-30"], "not a date"),
        (["--from", "May"], "not a date"),
        (["--from", ""], "not a date"),
        (["--from", "0001"], "not in the years"),
        (["--from", "2026-02", "--to", "2026-01"], "is not after"),
        (["--standby-watts", "nan"], "not plausible"),
        (["--sci-unit", "prediction"], "--sci-count"),
        (["--sci-unit", "run", "--sci-count", "0"], "not plausible"),
        (["--sci-count", "3"], "--sci-unit"),
        (["--html", "."], "it is a folder"),
        (["--csv", "-", "--json"], "standard output"),
        (["--market-factors", "absent.csv"], "absent.csv: No such file"),
        (["absent"], "absent: not a run"),
    ],
)
def test_bad_input_gets_one_message(run, options, words):
    result = run_command(run, *options)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(words, result.stderr)


def test_the_order_of_day_and_month_can_be_stated(run):
    assert fedwatt.account(run, end="01/02/2026", dates="dmy")["period"]["text"] == "up to 2026-02-01"
    assert fedwatt.account(run, end="01/02/2026", dates="mdy")["period"]["text"] == "up to 2026-01-02"


@given(
    st.dates(date(1900, 1, 1), date(2199, 12, 31)), st.sampled_from(["%Y-%m-%d", "%d.%m.%Y", "%d %B %Y", "%Y/%m/%d"])
)
def test_a_day_is_read_in_any_spelling(day, spelling):
    start_s = unix_s(day.isoformat())
    assert span_of(day.strftime(spelling), None) == Period(start_s, start_s + 86_400)


@given(st.text("0123456789-/.:+ TQZjanmy٣", max_size=22))
def test_any_text_is_a_period_or_a_message(text):
    try:
        assert str(Period.between(text, None, None)).endswith(" onwards")
    except FedwattError as error:
        assert str(error).startswith("--from ")


def test_an_empty_period_is_all_zeros_and_says_when_the_runs_were(run, tmp_path):
    options = (
        "--from",
        2020,
        "--to",
        2020,
        "--sci-unit",
        "run",
        "--csv",
        tmp_path / "a.csv",
        "--html",
        tmp_path / "a.html",
    )
    account = json.loads(run_command(run, *options, "--json").stdout)
    assert (account["energy_j"], account["co2e_g"]["total"], account["groups"]) == (0, 0, [])
    assert account["sci"]["g_per_unit"] is None
    assert "on 2025-12-31, and the last on 2026-02-13" in account["notes"][0]
    assert "Nothing falls in this period" in run_command(run, *options).stdout


def test_a_run_without_sessions_has_only_its_server(tmp_path):
    with ledger(tmp_path, server_cpu_s=360_000, server_pue=1, stop_reason=None):
        pass
    account = fedwatt.account(tmp_path, always_on=True)
    assert kwh_by(account) == {"2026-01": 1}
    assert any("Live or interrupted" in note for note in account["notes"])


def test_a_run_counts_once_however_it_is_named_or_copied(run, tmp_path):
    (tmp_path / "link").symlink_to(run)
    (tmp_path / "loop").symlink_to(tmp_path)
    shutil.copytree(run, tmp_path / "backups/older")
    with ledger(run) as made:
        made.session("d8", "2026-03-01", 8 * HOUR_S)
    once = fedwatt.account(run)
    account = fedwatt.account([tmp_path / "backups", run, tmp_path, run / ".." / "run", run])
    assert (account["energy_j"], account["standby"]) == (pytest.approx(15 * KWH_J), once["standby"])
    assert [(copy["name"], copy["of"]) for copy in account["copies"]] == [("older", "run")]


def test_copies_that_were_resumed_apart_share_only_their_past(run, tmp_path):
    shutil.copytree(run, tmp_path / "fork")
    for folder, hours in (run, 8), (tmp_path / "fork", 16):
        with ledger(folder) as made:
            made.session("d", "2026-03-01", hours * HOUR_S)
    assert kwh_by(fedwatt.account(tmp_path, by="run")) == {"fork": 23, "run": 8}


def test_runs_with_the_same_folder_name_stay_apart(tmp_path):
    for hours, site in enumerate(["north/run", "south/run", "other"], 1):
        with ledger(tmp_path / site) as made:
            made.session("d", "2026-03-01", hours * HOUR_S)
    assert kwh_by(fedwatt.account(tmp_path, by="run")) == {"north/run": 1, "south/run": 2, "other": 3}


def test_a_simulation_is_never_taken_for_real(run, tmp_path):
    with ledger(tmp_path / "trial", simulation="hash") as made:
        made.session("d", "2026-03-01")
    with pytest.raises(FedwattError, match=r"trial: it is a simulation, among real runs.*--mix-simulated"):
        fedwatt.account(tmp_path)
    assert "Simulated carbon account" in run_command(tmp_path / "trial").stdout
    assert "Partly simulated carbon account" in run_command(run, tmp_path / "trial").stdout
    result = run_command(tmp_path, "--mix-simulated", "--by", "run", "--csv", "-", "--html", tmp_path / "a.html")
    assert {row["run"]: row["simulated"] for row in csv.DictReader(io.StringIO(result.stdout))} == {
        "run": "no",
        "trial": "yes",
    }
    assert "Not for filing" in (tmp_path / "a.html").read_text()


def test_a_live_run_is_read_as_of_its_last_commit(tmp_path):
    with ledger(tmp_path, stop_reason=None) as made:
        made.session("d", "2026-03-01")
        made.db.commit()
        made.session("d", "2026-03-02")
        assert fedwatt.account(tmp_path)["energy_j"] == KWH_J


def test_a_damaged_run_in_a_folder_is_not_skipped(run, tmp_path):
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/run.db").write_text("no database" * 100)
    with pytest.raises(FedwattError, match=r"bad/run\.db: damaged"):
        fedwatt.account(tmp_path)


def test_a_run_of_format_2_is_read_and_left_unchanged(run):
    expected = fedwatt.account(run)
    with closing(sqlite3.connect(run / "run.db")) as db:
        db.executescript(
            "DROP TABLE presence; DROP TABLE heartbeat; ALTER TABLE sessions RENAME zone TO gone; "
            "ALTER TABLE sessions RENAME intensity_source TO gone_too; PRAGMA user_version = 2"
        )
    before = (run / "run.db").read_bytes()
    assert fedwatt.account(run)["groups"] == expected["groups"]
    assert (run / "run.db").read_bytes() == before


def test_names_stay_text_in_every_output(tmp_path):
    name, model = "=1+1 <b>[red]\x1b[2J", '=HYPERLINK("x")'
    with ledger(tmp_path / name) as made:
        made.session("d", "2026-03-01", model=model, zone="@zone")
    table, page = tmp_path / "a.csv", tmp_path / "a.html"
    shown = run_command(tmp_path / name, "--by", "run", "--csv", table, "--html", page).stdout
    assert "=1+1 <b>[red]" in shown
    assert "\x1b" not in shown
    assert next(csv.DictReader(table.read_text().splitlines()))["run"].startswith("'=1+1")
    assert "=1+1 &lt;b&gt;" in page.read_text()
    assert "<b>" not in page.read_text()
    run_command(tmp_path / name, "--by", "device", "--csv", table, "--html", page)
    row = next(csv.DictReader(table.read_text().splitlines()))
    assert (row["device_model"], row["zone"]) == (f"'{model}", "'@zone")


def test_the_page_is_dated_and_loads_nothing(run, tmp_path):
    account = json.loads(run_command(run, "--html", tmp_path / "a.html", "--json").stdout)
    page = lxml.html.parse(tmp_path / "a.html").getroot()
    assert page.xpath("//time/@datetime") == [account["created"]]
    assert page.xpath("//script | //@src | //@href") == ["data:,"]
    months = page.xpath("//section[h2 = 'Training by month']//tbody/tr")
    assert [(row[0].text.strip(), row[1].text) for row in months] == [
        ("2025-12", "1"),
        ("2026-01", "2"),
        ("2026-02", "4"),
        ("Total", "7"),
    ]


def test_the_csv_has_the_figures_of_the_json(mixed, tmp_path):
    account = json.loads(run_command(*mixed, "--json", "--csv", tmp_path / "a.csv").stdout)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    for row, group in zip(rows, account["groups"], strict=True):
        assert (row["month"], int(row["sessions"])) == (group["month"], group["sessions"]["total"])
        assert [float(row[key]) for key in ("low_g", "high_g")] == group["co2e_range_g"]
        assert float(row["co2e_g"]) == group["co2e_g"]["total"]
        assert float(row["measured_j"]) == group["energy_by_basis_j"]["measured"]
        assert float(row["standby_energy_j"]) == group["standby"]["energy_j"]


@pytest.mark.parametrize("option", ["--csv", "--html"])
def test_another_file_is_not_overwritten(run, tmp_path, option):
    (tmp_path / "mine").write_text("month,energy_j\n")
    assert "give another name" in run_command(run, option, tmp_path / "mine").stderr
    assert (tmp_path / "mine").read_text() == "month,energy_j\n"


def test_one_month_is_not_repeated_in_tables_of_groups(run):
    shown = run_command(run, "--from", "2026-02").stdout
    assert re.search(r"Totals for 2026-02.*Training, 1 session +4 kWh.*100% profile", shown, re.S)
    assert "by month" not in shown


def test_a_long_table_shows_the_costliest_and_sums_the_rest(tmp_path):
    with ledger(tmp_path) as made:
        for number in range(1, 41):
            made.session(f"d{number:02}", "2026-03-01", number * HOUR_S)
    training = run_command(tmp_path, "--by", "device").stdout.partition("Standby by")[0]
    assert training.index("d40") < training.index("d11")
    assert "d10" not in training
    assert " 55 " in next(line for line in training.splitlines() if "10 others" in line)


def test_a_service_counts_each_of_its_runs_once_however_they_are_named(tmp_path):
    folder = ServiceFolder(tmp_path / "dir", create=True)
    for name, start in ("one", "2026-01-01T01:00"), ("one@2", "2026-01-01T02:00"):
        with ledger(folder.runs / name, server_cpu_s=100) as run:
            run.spell("a", "2026-01-01T00:00", "2026-01-01T05:00")
            run.session("a", start)
    with ledger(folder.inputs / "new/trial", server_cpu_s=100):
        (folder.runs / "starting").mkdir()
        (folder.runs / "starting/run.db").touch()
    runs, hardware = [*folder.runs.iterdir()], tmp_path / "hardware.csv"
    hardware.write_text("device,embodied_g,life_hours\na,1000,1000")
    for paths in [folder.path], runs, [folder.path, *runs]:
        account = fedwatt.account(paths, hardware=hardware, sci_unit="run", sci_dedicated=True)
        assert [run["name"] for run in account["runs"]] == ["one", "one@2"]
        assert account["energy_by_part_j"]["server"] == sum(
            summarise(run)["energy_by_part_j"]["server"] for run in folder.runs.glob("one*")
        )
        assert account["standby"]["energy_j"] == pytest.approx(3 * HOUR_S * 10)
        assert account["sci"]["embodied_g"] == pytest.approx(5)
    with ledger(folder.path / "before-the-service", server_cpu_s=100) as run:
        run.session("a", "2025-12-01T01:00")
    assert len(fedwatt.account(folder.path)["runs"]) == 3


def test_an_aggregators_work_counts_as_the_servers_in_the_report_and_the_account(tmp_path):
    with ledger(tmp_path) as run:
        run.session("a", "2026-01-02")
        run.session("_aggregator-x", "2026-01-02", 2 * HOUR_S, outcome="aggregated", country="PL")
    report, account = summarise(tmp_path), json.loads(run_command(tmp_path, "--by", "device", "--json").stdout)
    for figures, part in (report, "client_compute"), (account, "devices"):
        kwh = {name: energy_j / KWH_J for name, energy_j in figures["energy_by_part_j"].items() if energy_j}
        assert kwh == pytest.approx({part: 1, "server": 2, "total": 3})
        assert figures["co2e_g"]["server"] == pytest.approx(2 * find_country("PL").g_per_kwh)
    assert (report["time_s"]["compute"], [row["device"] for row in report["devices"]]) == (HOUR_S, ["a"])
    assert (account["sessions"]["total"], kwh_by(account)) == (1, {"(server)": 2, "a": 1})
