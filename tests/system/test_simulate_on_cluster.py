"""One simulation on a real Dask cluster, whose workers have none of its files, against the same on this machine."""

import gc
import json
import logging
import signal
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import fedwatt
from fedwatt_coordinator.simulation import cluster as caller
from fedwatt_coordinator.simulation import worker
from fedwatt_wire import FedwattError
from tests.support.dask_cluster import DaskCluster
from tests.support.fleet import BIN, Process, assert_one_message, command
from tests.support.lab import Lab
from tests.support.photos import CLASSES, backbone_model, write_photos
from tests.support.simulations import ASYNC, TASKS, result_of
from tests.support.waiting import until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(DaskCluster(tmp_path_factory.mktemp("cluster"))) as started:
        yield started


@pytest.fixture
def calls(monkeypatch):
    """The Dask tasks that this process sends, each as (worker's address, function's name, arguments)."""
    made, call = [], caller.ClusterTrainers._call

    def noted(self, target, function, *arguments):
        made.append((target.address, function.__name__, arguments))
        return call(self, target, function, *arguments)

    monkeypatch.setattr(caller.ClusterTrainers, "_call", noted)
    return made


def simulated(task, out, **options):
    return result_of(fedwatt.simulate(task, out, progress=False, **options).path)


def assert_as_local(task, folder, address, **options):
    assert simulated(task, folder / "dask", scheduler=address, **options) == simulated(task, folder / "local")


@pytest.mark.parametrize("name", TASKS)
def test_it_equals_the_local_run_and_sends_each_thing_once(lab, awkward_bundle, cluster, calls, monkeypatch, name):
    monkeypatch.setattr(caller, "CHUNK_BYTES", 2**16)
    lab.bundle = awkward_bundle.folder
    lab.add_own_parts()
    monkeypatch.chdir(lab.folder)
    assert_as_local(Path(lab.task(**TASKS[name]).name), lab.folder, cluster.address)
    assert any(function == "train" for _, function, _ in calls)
    # The first arguments say which part of which archive, or which version, is sent.
    lengths = {"begin": 0, "receive": 2, "keep_weights": 1}
    sent = Counter((at, kind, arguments[: lengths[kind]]) for at, kind, arguments in calls if kind in lengths)
    assert set(sent.values()) == {1}
    until(lambda: not list(cluster.scratch.glob("fedwatt-*")))


def test_photos_through_a_frozen_prefix(tmp_path, cluster):
    fedwatt.export(*backbone_model(), tmp_path / "bundle", classes=CLASSES)
    write_photos(tmp_path / "photos", range(48))
    keys = {"eval_data": None, "local": {"batch_size": 8, "flip": True}, "simulation": {"data": "photos", "devices": 4}}
    assert_as_local(Lab(tmp_path, tmp_path / "bundle").task(**keys), tmp_path, cluster.address)


def test_an_empty_folder_still_numbers_the_classes_and_the_data_may_be_the_parent_folder(tmp_path, cluster):
    fedwatt.export(*backbone_model(), tmp_path / "bundle")
    write_photos(tmp_path / "photos", [seed for seed in range(36) if seed % 3])
    (tmp_path / "photos" / CLASSES[0]).mkdir()
    keys = {"eval_data": None, "local": {"batch_size": 8}, "simulation": {"data": "photos/dog/..", "devices": 2}}
    assert_as_local(Lab(tmp_path, tmp_path / "bundle").task(**keys), tmp_path, cluster.address)


def test_texts_with_a_file_for_each_device(tmp_path, cluster):
    import peft

    from tests.support.pretrained import tiny, tiny_tokenizer
    from tests.system.test_text import sentences, write_jsonl

    model = peft.get_peft_model(tiny("bert"), peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query"]))
    fedwatt.export(model, None, tmp_path / "bundle", tokenizer=tiny_tokenizer())
    (tmp_path / "texts").mkdir()
    for seed, name in enumerate("abc"):
        write_jsonl(tmp_path / "texts" / f"{name}.jsonl", sentences(20, seed))
    keys = {"eval_data": None, "local": {"optimizer": "adamw", "batch_size": 8}, "simulation": {"data": "texts"}}
    assert_as_local(Lab(tmp_path, tmp_path / "bundle").task(**keys), tmp_path, cluster.address)


def test_a_transform_may_be_an_object_and_its_failures_name_the_users_file(lab, cluster):
    class Double(fedwatt.DeviceTransform):
        def apply(self, delta, session):
            return {name: 2 * change for name, change in delta.items()}

    body = " def apply(self, delta, session): return 1 / 0 if session.device == 'device-1' else delta"
    (lab.folder / "own.py").write_text(f"import fedwatt\nclass Fussy(fedwatt.DeviceTransform):\n{body}\n")
    task = fedwatt.Task.load(lab.task(simulation={"devices": 4}, device_transforms=["own.py:Fussy"]))
    assert_as_local(replace(task, device_transforms=(*task.device_transforms, Double())), lab.folder, cluster.address)
    assert "own.py, line 3" in str(result_of(lab.folder / "dask")["sessions"])


def test_a_worker_that_has_deleted_its_files_is_sent_them_again(lab, cluster):
    from distributed import Client

    def forget(version):
        if version.version == 1:
            with Client(cluster.address, set_as_default=False) as client:
                client.run(lambda: worker._workspaces.clear())

    assert_as_local(lab.task(simulation={"devices": 4}), lab.folder, cluster.address, callbacks=forget)


def test_a_worker_with_another_release_is_refused(lab, cluster, monkeypatch):
    monkeypatch.setattr(worker, "software", lambda: {"fedwatt": "99"})
    with pytest.raises(FedwattError, match=r"and this machine 99.*the same command resumes"):
        simulated(lab.task(), lab.folder / "run", scheduler=cluster.address)


def test_an_address_that_is_not_one_gets_one_message_and_writes_nothing(lab):
    failed = command("fedwatt", "simulate", lab.task(), "--out", lab.folder / "run", "--scheduler", "nothing://here")
    assert_one_message(failed, "check --scheduler")
    assert not (lab.folder / "run").exists()


def test_it_outlives_its_workers_its_scheduler_and_a_kill(lab, tmp_path_factory, calls, monkeypatch, caplog):
    monkeypatch.setattr(caller, "NO_WORKERS_S", 1)
    keys = {"server": ASYNC, "compression": {"upload": "int8"}, "simulation": {"devices": 20}}
    task, out = lab.task(**keys, stop={"max_versions": 50}), lab.folder / "dask"

    def go_on(actions):
        """Resume on the cluster, and do each action at its version, once."""

        def act(version):
            actions.pop(version.version, lambda: None)()

        return simulated(task, out, scheduler=cluster.address, callbacks=act)

    with closing(DaskCluster(tmp_path_factory.mktemp("losses"))) as cluster:

        def add_worker():
            cluster.add_worker().says("Registered to")

        def kill_one_at_work():
            address = [address for address, function, _ in calls if function == "train"][-1]
            next(each for each in cluster.workers if address in each.output).kill()

        def kill_first_two():
            for each in cluster.workers[:2]:
                each.kill()

        with pytest.raises(FedwattError, match=r"has had no workers.*the same command resumes"):
            go_on({5: kill_one_at_work, 12: add_worker, 13: kill_first_two, 22: lambda: cluster.workers[2].kill()})
        assert len(result_of(out)["versions"]) > 22
        assert "is lost; its sessions will be trained again" in caplog.text

        cluster.add_worker()
        calls.clear()
        with pytest.raises(FedwattError, match=r"scheduler is lost.*the same command resumes"):
            go_on({35: cluster.scheduler.kill})
        assert min(arguments[0].lease.version for _, function, arguments in calls if function == "train") > 13

    assert simulated(task, out) == simulated(task, lab.folder / "local")
    assert "starts again" not in caplog.text
    gc.collect()  # at which asyncio logs the error of an abandoned task
    assert "never retrieved" not in caplog.text


DEADLY = """
import os, pathlib, sys, fedwatt
def die_at(moment):
    if "worker" in sys.argv and pathlib.Path({!r}).read_text() == moment:
        os._exit(1)
die_at("loading")
class Deadly(fedwatt.DeviceTransform):
    def apply(self, delta, session):
        die_at(f"{{session.device}} {{session.version}}")
        return delta
"""


def test_it_gives_up_on_data_or_a_session_that_kills_three_workers(lab, tmp_path_factory, caplog):
    caplog.set_level(logging.INFO)
    moment, out = lab.folder / "moment", lab.folder / "dask"
    (lab.folder / "own.py").write_text(DEADLY.format(str(moment)))
    task = lab.task(simulation={"devices": 4}, device_transforms=["own.py:Deadly"])
    with closing(DaskCluster(tmp_path_factory.mktemp("deadly"), workers=0)) as cluster:
        for when, doing in ("loading", "loaded the model and data"), ("device-2 2", "trained device-"):
            moment.write_text(when)
            workers = [cluster.add_worker() for _ in range(3)]
            for each in workers:
                each.says("Registered to")
            with pytest.raises(FedwattError, match=f"3 workers were lost while they {doing}.*the same command resumes"):
                simulated(task, out, scheduler=cluster.address)
            assert [each.wait(10) for each in workers] == [1, 1, 1]
    assert simulated(task, out) == simulated(task, lab.folder / "local")
    assert "resuming from version 2" in caplog.text


# It stays at the version that the file "hold" names until a checkpoint is due, and at the next until that is emptied.
HOLDING = """
import time
from pathlib import Path
def slow(version):
    if str(version.version) == Path("hold").read_text():
        time.sleep(2.1)
    if str(version.version - 1) == Path("hold").read_text():
        print("held", flush=True)
        while Path("hold").read_text():
            time.sleep(0.02)
"""


def test_the_command_resumes_after_ctrl_c_and_after_a_kill(lab, cluster):
    (lab.folder / "own.py").write_text(HOLDING)
    task = lab.task(simulation={"devices": 4}, stop={"max_versions": 9}, callbacks=["own.py:slow"])
    arguments = ["simulate", task.name, "--out", "run", "--scheduler", cluster.address, "--json"]
    for version, sent, status in (2, signal.SIGINT, 130), (5, signal.SIGKILL, -signal.SIGKILL):
        (lab.folder / "hold").write_text(str(version))
        process = Process([BIN / "fedwatt", *arguments], lab.folder / "log", cwd=lab.folder)
        try:
            process.says("held")
            process.send_signal(sent)
            (lab.folder / "hold").write_text("")
            process.ends(status)
        finally:
            process.kill()
    last = command("fedwatt", *arguments, cwd=lab.folder)
    assert "resuming from version 5" in last.stderr
    assert json.loads(last.stdout)["versions"] == 9
    plain = lab.task(simulation={"devices": 4}, stop={"max_versions": 9})
    assert result_of(lab.folder / "run") == simulated(plain, lab.folder / "local")
