"""Serves a service's dashboard, /metrics and /healthz, and each run's own dashboard under /runs/NAME/."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import Receive, Scope, Send

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.listing import listed
from fedwatt_coordinator.daemon.states import ACTIVE, Entry
from fedwatt_coordinator.dashboard import http, metrics, page
from fedwatt_coordinator.dashboard.server import RunSite
from fedwatt_coordinator.inventory import text
from fedwatt_coordinator.inventory.listing import listing
from fedwatt_coordinator.inventory.query import KINDS, SORTS, Query
from fedwatt_coordinator.service.health import Health
from fedwatt_coordinator.store.connection import DATABASE_FILE

PAGE_DEVICES, MAX_TASKS, MAX_SEARCH_CHARS = 50, 200, 200
MAX_OPEN_RUNS = 8  # each keeps a copy of its ledger in memory


def _query_of(request: Request) -> Query:
    """Return the page of devices that a request asks for. A value that makes no sense is ignored."""
    state, sort, search = (request.query_params.get(key, "").strip() for key in ("state", "sort", "search"))
    return Query(
        state=state if state in KINDS else "",
        search=search[:MAX_SEARCH_CHARS],
        sort=sort if sort in SORTS else "name",
        offset=http.whole_number(request, "offset"),
        limit=PAGE_DEVICES,
    )


def _address_of(query: Query, offset: int) -> str:
    values = asdict(query) | {"offset": max(offset, 0), "limit": None}
    return f"?{urlencode({key: value for key, value in values.items() if value})}#devices"


def _place_in_list(entry: Entry) -> tuple[bool, bool, float]:
    """Failed tasks come first, and then the active ones. Among those alike, the latest is first."""
    return entry.state != "failed", entry.state not in ACTIVE, -entry.submitted_unix_s


class _ServiceSite:
    """The web application. `health` asks the service how it is doing, if it runs in this process."""

    def __init__(self, folder: ServiceFolder, health: Callable[[], Health] | None) -> None:
        self._folder, self._health = folder, health
        self._run_site = functools.lru_cache(MAX_OPEN_RUNS)(lambda path: RunSite([path], None, is_in_service=True))
        paths = {"/": self._page, "/metrics": self._metrics, "/healthz": lambda _: http.healthz(self._problem())}
        routes = [Route(path, http.endpoint(answer)) for path, answer in paths.items()]
        self.app = Starlette(routes=[*routes, Mount("/runs/{name}", self._run)])

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = self._folder.runs / scope["path_params"]["name"]
        if path in self._folder.runs.iterdir() and (path / DATABASE_FILE).is_file():
            await self._run_site(path).app(scope, receive, send)
        else:
            await PlainTextResponse("no such run", 404, http.HEADERS)(scope, receive, send)

    def _problem(self) -> str | None:
        if self._health:
            return self._health().problem
        return None if self._folder.is_served else "the service is not running"

    def _page(self, request: Request) -> Response:
        query, entries = _query_of(request), self._folder.queue.entries()
        shown = sorted(entries, key=_place_in_list)[:MAX_TASKS]
        with listing(self._folder) as inventory:
            html = page.of_service(
                name=self._folder.path.name,
                problem=self._problem(),
                checked_unix_s=time.time(),
                tasks=[listed(self._folder, entry) for entry in shown],
                task_counts=Counter(entry.state for entry in entries),
                costs=inventory.task_costs(),
                counts=inventory.counts(),
                aggregators=inventory.aggregators(),
                unreadable=inventory.problems,
                query=query,
                matching=inventory.count(query),
                devices=[(device, text.cells(device)) for device in inventory.devices(query)],
                address_of=functools.partial(_address_of, query),
                headings=text.HEADINGS,
                cost_headings=text.COST_HEADINGS,
            )
        return HTMLResponse(html, headers=http.HEADERS)

    def _metrics(self, _request: Request) -> Response:
        tasks = [listed(self._folder, entry) for entry in self._folder.queue.entries()]
        health = self._health() if self._health else None
        with listing(self._folder) as inventory:
            body = metrics.of_service(tasks, inventory, health)
        return Response(body, headers=http.HEADERS, media_type=metrics.MEDIA_TYPE)


@contextlib.contextmanager
def serving(
    folder: ServiceFolder, address: str | None = None, health: Callable[[], Health] | None = None
) -> Iterator[None]:
    """Serve the dashboard from a thread, on HOST:PORT or else on loopback, and log its URL."""
    with http.running(_ServiceSite(folder, health).app, address) as announce:
        announce()
        yield
