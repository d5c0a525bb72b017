"""`simulate` and `serve`: train a task to its end, and return the run. The commands of the same names call these."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from os import PathLike
from os.path import expanduser
from pathlib import Path

from fedwatt.connection import aggregating, coordinating, open_folder, starts_broker, uses_folder
from fedwatt.extras import require
from fedwatt.progress import progress_line, showing_notices
from fedwatt.run import Run
from fedwatt_agent.cli.access import Access
from fedwatt_common.console import stopping_on_signals
from fedwatt_coordinator.algorithms import Version
from fedwatt_coordinator.dashboard import http, server
from fedwatt_coordinator.engine.stopping import HOPELESS
from fedwatt_coordinator.fleet.serving import SERVING_FOLDER
from fedwatt_coordinator.service import Coordinator
from fedwatt_coordinator.service.progress import log as coordinator_log
from fedwatt_coordinator.simulation import Simulator
from fedwatt_coordinator.task import Task, load_task
from fedwatt_coordinator.task.loading import map_paths
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import KEEPALIVE_S

FilePath = str | PathLike[str]
Callbacks = Iterable[Callable[[Version], object]] | Callable[[Version], object]


def prepare_task(task: Task | FilePath, callbacks: Callbacks, *, simulated: bool) -> Task:
    """Return the task, loaded if it is a path, with `callbacks` added to its own and with "~" expanded in its paths."""
    if not isinstance(task, Task):
        task = load_task(task, simulated=simulated)
    added = [callbacks] if callable(callbacks) else callbacks
    return map_paths(replace(task, callbacks=(*task.callbacks, *added)), expanduser)


def simulate(
    task: Task | FilePath,
    out: FilePath,
    *,
    callbacks: Callbacks = (),
    threads: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Run:
    """Train a task on the virtual fleet of its `simulation` settings, and return the run.

    The training is real; times, joules and grams are simulated. If `out` already holds this same simulation, finished,
    it is returned as it is, unless there are callbacks or parts given as objects. If it holds it unfinished,
    it is resumed, unless a part other than a callback is an object. Callbacks see every version again.

    Args:
        task: A `Task`, or the path of a task file.
        out: The run folder to write.
        callbacks: Functions that are called with each `Version`. One that returns True stops the run.
        threads: How many sessions train at once; by default one for each core. It does not change the result.
        scheduler: The address of a Dask scheduler, such as tcp://HOST:8786, on whose workers the sessions then train.
            It does not change the result either.
        progress: Whether to show a line with the latest version, its metrics and the CO2e so far.

    Raises:
        FedwattError: The task or its files are wrong, no session can succeed, or the cluster was lost.
        KeyboardInterrupt: Ctrl-C, a notebook's interrupt or SIGTERM came first. The latest model has been written, and
            the run can be resumed.
    """
    if scheduler:
        require("cluster")
    settings, out = prepare_task(task, callbacks, simulated=True), Path(out).expanduser()
    with progress_line(settings.stop.max_versions) if progress else nullcontext() as show:
        # Progress is not a callback here, as callbacks make a finished simulation run again.
        watch = (lambda run: show(run.as_shown(run.latest))) if show else None
        simulator = Simulator(settings, out, threads, watch=watch, scheduler=scheduler)
        with stopping_on_signals(simulator.stop):
            reason = simulator.run()
    # `reason` is the stop rule that was met, or None if a signal came first.
    if reason is None:
        raise KeyboardInterrupt
    # The simulator gave up because sessions kept failing. Name the task file in the error, if there is one.
    if reason.startswith(HOPELESS):
        raise FedwattError(f"{out if isinstance(task, Task) else task}: {reason}")
    return Run(out)


def serve(
    task: Task | FilePath,
    out: FilePath,
    *,
    broker: str | None = None,
    callbacks: Callbacks = (),
    dashboard: str | bool = True,
    progress: bool = True,
    fleet_dir: FilePath | None = None,
    fleet: str | None = None,
    ca: FilePath | None = None,
    cert: FilePath | None = None,
    key: FilePath | None = None,
    keepalive_s: int = KEEPALIVE_S,
    allow_plain: bool = False,
    aggregators: int = 0,
    remote_aggregators: bool = False,
) -> Run:
    """Coordinate a task among real devices until a stop rule is met, and return the run. The same call again resumes.

    The devices that are online at the end are sent the final model. The same call again sends it to any that lack it.

    Args:
        task: A `Task`, or the path of a task file.
        out: The run folder, new or to resume.
        broker: An mqtt://, mqtts:// or wss:// URL. By default it is the fleet folder's, or else mqtt://127.0.0.1:1883.
        callbacks: Functions that are called with each `Version`, on a worker thread. One that returns True stops the
            run.
        dashboard: Where to serve the dashboard: "HOST:PORT", True for a port on loopback, or False for nowhere.
        progress: Whether to show the dashboard's address, why the run is waiting, and a line with the latest version.
        fleet_dir: The folder from `fedwatt init`. By default it is ./fleet, if that exists and no `broker` is given.
        fleet: A name that keeps apart fleets on one broker.
        ca: The certificate of the authority that signed an existing broker. By default the system's are trusted.
        cert: A client certificate for an existing broker, in PEM.
        key: The key of `cert`, if that is not in the same file.
        keepalive_s: The MQTT keep-alive interval.
        allow_plain: Whether to allow unencrypted mqtt:// to another machine.
        aggregators: How many aggregators to start on this machine. With any, they move all the devices' files.
        remote_aggregators: Whether to leave those files to aggregators even if none is started here.

    Raises:
        FedwattError: The task or its files are wrong, or the broker cannot be reached.
        KeyboardInterrupt: Ctrl-C, a notebook's interrupt or SIGTERM came first. The latest model has been written, and
            the run can be resumed.
    """
    ca, cert, key, fleet_dir = (Path(path).expanduser() if path else None for path in (ca, cert, key, fleet_dir))
    access = Access(broker, fleet, ca, cert, key, keepalive_s, allow_plain)
    task, out = prepare_task(task, callbacks, simulated=False), Path(out).expanduser()
    if task.repeat:
        coordinator_log.warning("[repeat] has no effect here; only `fedwatt service` repeats a task")
    with ExitStack() as stack:
        if progress:
            show = stack.enter_context(progress_line(task.stop.max_versions))
            task = replace(task, callbacks=(*task.callbacks, show))
            stack.enter_context(showing_notices(coordinator_log))
            stack.enter_context(showing_notices(http.log))
        is_broker_new = starts_broker(access, fleet_dir)
        folder = open_folder(fleet_dir) if uses_folder(access, fleet_dir) else None
        summary_path = folder.path / SERVING_FOLDER if folder else None
        route = stack.enter_context(coordinating(access, fleet_dir))
        local = aggregating(aggregators, out, access, folder)
        coordinator = Coordinator(
            task,
            out,
            *route,
            is_broker_new=is_broker_new,
            summary_path=summary_path,
            has_aggregators=aggregators > 0 or remote_aggregators,
            on_claim=lambda: stack.enter_context(local),
        )
        coordinate(coordinator, out, dashboard)
    return Run(out)


def coordinate(
    coordinator: Coordinator, out: Path, dashboard: str | bool = True, on_start: Callable[[], None] = lambda: None
) -> None:
    """Serve a coordinator's run with its dashboard. Raise `KeyboardInterrupt` if a signal comes before a stop rule.

    `on_start` is called once devices can check in.
    """
    with ExitStack() as stack:
        announcements = [on_start]
        if dashboard and str(dashboard).lower() != "off":
            address = None if dashboard is True else str(dashboard)
            announcements.insert(0, stack.enter_context(server.serving(out, address, coordinator.health)))

        def announce() -> None:
            for announcement in announcements:
                announcement()

        with stopping_on_signals(coordinator.stop):
            if coordinator.serve(announce) is None:
                raise KeyboardInterrupt
