"""Runs the browser library's modules for tests: under Node, or in a page that a server on loopback serves."""

import fcntl
import json
import mimetypes
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from fedwatt_coordinator.gateway import vendor

ROOT = Path(__file__).parents[2]
WEB = ROOT / "edge_agent/web"
NODE_MODULES = ROOT / "node_modules"
TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}
PAGE = """<!doctype html><title>Test</title><link rel="icon" href="data:,">
<script type="importmap">{"imports": {"mqtt": "/vendor/mqtt.esm.js"}}</script>"""
# It calls a module's default export, in the page or in a worker, and posts what comes of that.
CALL = """
const report = (outcome) => fetch("/outcome", {method: "POST", body: JSON.stringify(outcome)});
const {module, argument} = await (await fetch("/call")).json();
try {
  await report({value: await (await import(module)).default(argument) ?? null});
} catch (error) {
  await report({error: `${error}\\n${error?.stack}`});
}"""
IN_WORKER = """
new Worker("/call.js", {type: "module"}).onerror = (event) =>
  fetch("/outcome", {method: "POST", body: JSON.stringify({error: event.message ?? "the worker did not load"})});"""


def need_node():
    if not shutil.which("node") or not (NODE_MODULES / "onnxruntime-web").is_dir():
        pytest.skip("needs Node and `make node_modules`")


def vendor_root():
    """Return a value for FEDWATT_PAGE_FILES. The files come from node_modules, and are kept there for later tests."""
    need_node()
    root = NODE_MODULES.resolve() / ".cache/fedwatt"
    root.mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not vendor.find(root):
            vendor.install(root, NODE_MODULES)
    return root


def run_in_node(module, argument=None, timeout_s=300):
    """Return what the default export of the file `module` returns for `argument`. Both travel as JSON."""
    need_node()
    script = """
        import {readFileSync, writeFileSync} from "node:fs";
        const value = await (await import(process.env.MODULE)).default(JSON.parse(readFileSync(0, "utf8")));
        writeFileSync(process.env.RESULT, JSON.stringify(value ?? null));
        process.exit(0);"""
    with tempfile.TemporaryDirectory() as folder:
        result, main = Path(folder, "result.json"), Path(folder, "main.mjs")
        main.write_text(script)
        done = subprocess.run(
            ["node", main],
            input=json.dumps(argument, default=str),
            env=os.environ | {"MODULE": Path(module).resolve().as_uri(), "RESULT": str(result)},
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return json.loads(result.read_text())


class Site:
    """Serves an empty page at /, edge_agent/web at /web/, the vendor files at /vendor/, and each folder given by name.

    `requests` lists the (path, bytes sent) of each file served. A path in `broken` gets status 503.
    """

    def __init__(self, is_isolated=True, **folders):
        self.folders = {"web": WEB, "vendor": vendor.require(vendor_root()), **folders}
        self.is_isolated, self.requests, self.broken = is_isolated, [], set()
        self.call, self.outcomes = None, queue.Queue()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def run(self, browser, module, argument=None, in_worker=False, timeout_s=120):
        """Return what a module's default export returns for `argument` in a new page. Both travel as JSON.

        `module` is a path on this site, such as "/web/test/support/x.js". `browser` needs only `open(url)`.
        """
        self.call = {"module": module, "argument": argument}
        browser.open(self.url + ("worker.html" if in_worker else "page.html"))
        outcome = self.outcomes.get(timeout=timeout_s)
        assert "error" not in outcome, outcome["error"]
        return outcome["value"]

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, path = self.server.site, unquote(urlsplit(self.path).path)
        texts = {
            "/": (PAGE, "text/html"),
            "/page.html": (f'{PAGE}<script type="module" src="/call.js"></script>', "text/html"),
            "/worker.html": (f"{PAGE}<script>{IN_WORKER}</script>", "text/html"),
            "/call.js": (CALL, "text/javascript"),
            "/call": (json.dumps(site.call), "application/json"),
        }
        if path in texts:
            return self._send(200, texts[path][0].encode(), {"Content-Type": texts[path][1]})
        top, _, rest = path[1:].partition("/")
        if path in site.broken:
            return self._send(503)
        if top not in site.folders or ".." in rest or not (file := Path(site.folders[top], rest.lstrip("/"))).is_file():
            return self._send(404)
        headers = {
            "Content-Type": TYPES.get(file.suffix) or mimetypes.guess_type(file)[0] or "application/octet-stream"
        }
        if top == "vendor":
            file = vendor.compressed(file)
            headers |= {"Content-Encoding": "gzip", "Cache-Control": "max-age=31536000, immutable"}
        site.requests.append((path, file.stat().st_size))
        return self._send(200, file.read_bytes(), headers)

    def do_POST(self):
        self.server.site.outcomes.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self._send(200)

    def _send(self, status, body=b"", headers=None):
        headers = {"Content-Length": len(body), "Cache-Control": "no-store", **(headers or {})}
        if self.server.site.is_isolated:
            headers |= {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
