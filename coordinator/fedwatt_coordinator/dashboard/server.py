"""Serves a run's dashboard, /metrics and /healthz over HTTP. It reads the run's folder and changes nothing."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from fedwatt_coordinator.dashboard import http, metrics, page
from fedwatt_coordinator.dashboard.http import HEADERS, MAX_CONNECTIONS
from fedwatt_coordinator.dashboard.live import LiveRuns
from fedwatt_coordinator.service.health import Health
from fedwatt_wire import FedwattError
from fedwatt_wire.files import is_locked

# A request for an update is held this long. The page then needs no timer, which a browser slows in a hidden tab.
HOLD_S = 1.0
LINGER_S = 5.0  # a page counts as open this long after it asked, and the server waits this long for it at the end


class RunSite:
    """The web application of the first of the `folders`. The arguments are as for `serving` and `LiveRuns`."""

    def __init__(
        self, folders: Sequence[Path], health: Callable[[], Health] | None, *, is_in_service: bool = False
    ) -> None:
        self._run, self._health = folders[0], health
        self.runs = LiveRuns(folders, is_in_service=is_in_service)
        self._asked_s: dict[str, float] = {}  # when each open page last asked for an update, by its random name
        paths = {"/": self._page, "/plotly.js": self._library, "/sessions": self._sessions}
        paths |= {"/metrics": self._metrics, "/healthz": self._healthz}
        routes = [Route(path, http.endpoint(answer)) for path, answer in paths.items()]
        self.app = Starlette(routes=[*routes, Route("/update", http.endpoint(self._update, self._hold))])

    def say_goodbye(self, error: str | None) -> None:
        """Give the open pages their last update, and wait until they have it. `error` is what ended the run."""
        if self._open_pages():
            with contextlib.suppress(FedwattError):
                self.runs.close(error)
                deadline_s = time.monotonic() + LINGER_S
                while self._asked_s and time.monotonic() < deadline_s:
                    time.sleep(0.05)

    def _open_pages(self) -> dict[str, float]:
        """Forget the pages that no longer ask, and return the others."""
        latest = list(self._asked_s.items())[-MAX_CONNECTIONS:]
        self._asked_s = {name: asked_s for name, asked_s in latest if time.monotonic() - asked_s < LINGER_S}
        return self._asked_s

    async def _hold(self, request: Request) -> None:
        """Note that a page is open, and wait `HOLD_S`. A page that has the last update is turned away at once."""
        name, server = request.query_params.get("page", "")[:32], request.query_params.get("server", "")
        if self.runs.has_last_update(server, http.whole_number(request, "number")):
            self._asked_s.pop(name, None)
        else:
            self._open_pages()[name] = time.monotonic()
            await asyncio.sleep(HOLD_S)

    def _page(self, _request: Request) -> Response:
        return HTMLResponse(self.runs.page(), headers=HEADERS)

    def _update(self, request: Request) -> Response:
        server, number = request.query_params.get("server", ""), http.whole_number(request, "number")
        if self.runs.has_last_update(server, number):
            return Response(status_code=204, headers=HEADERS)
        return JSONResponse(self.runs.update(server, number), headers=HEADERS)

    def _sessions(self, request: Request) -> Response:
        rows = self.runs.sessions_of(request.query_params.get("device", ""), http.whole_number(request, "skipped"))
        return JSONResponse(rows, headers=HEADERS)

    def _library(self, _request: Request) -> Response:
        headers = HEADERS | {"Cache-Control": "max-age=86400"}
        return Response(page.plotly_script(), headers=headers, media_type="text/javascript")

    def _metrics(self, _request: Request) -> Response:
        text = metrics.of_run(self.runs.view(), self._health() if self._health else None)
        return Response(text, headers=HEADERS, media_type=metrics.MEDIA_TYPE)

    def _healthz(self, _request: Request) -> Response:
        """Answer 200 if the run is being served without a problem, or else 503 with the problem."""
        problem = self._health().problem if self._health else None
        # A coordinator in another process shows only by its lock on the run folder.
        if not self._health and not is_locked(self._run):
            problem = "the run is not served"
        return http.healthz(problem)


@contextlib.contextmanager
def serving(
    run: Path, address: str | None = None, health: Callable[[], Health] | None = None, compare: Sequence[Path] = ()
) -> Iterator[Callable[[], None]]:
    """Serve the dashboard from a thread, on HOST:PORT or else on loopback.

    Yield a function to call once the run is open, which logs the URL.

    `health` asks the coordinator how it is doing, if one runs in this process. The page compares the run with those in
    `compare`.
    """
    site, stopped, failure = RunSite(page.runs_to_show(run, compare), health), threading.Event(), None
    if health is None:
        site.runs.view()  # refuses a mistyped folder at once, and makes the first page quick
    with http.running(site.app, address) as log_url:

        def announce() -> None:
            threading.Thread(target=site.runs.read_ahead, args=[stopped], name="dashboard reader", daemon=True).start()
            log_url()

        try:
            yield announce
        except FedwattError as error:
            failure = str(error)
            raise
        finally:
            stopped.set()
            site.say_goodbye(failure)
