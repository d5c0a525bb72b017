"""The page's own files: its HTML, and the scripts and styles in page/ and src/."""

import base64
import gzip
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

from fedwatt_coordinator.gateway import vendor
from fedwatt_coordinator.gateway.stamps import stamp_of

TEMPLATE = "page/index.html"
VENDOR_URL = f"vendor/{vendor.VERSION}/"
# The system's own table may lack some of these, and a browser runs a module or WebAssembly only under its true type.
MEDIA_TYPES = {
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": "application/json",
    ".md": "text/plain",
    ".mjs": "text/javascript",
    ".png": "image/png",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
    ".wasm": "application/wasm",
    ".webmanifest": "application/manifest+json",
}
_IMPORT_MAP = json.dumps({"imports": {"mqtt": f"./{VENDOR_URL}{vendor.MQTT_MODULE}"}})
_IMPORT_MAP_HASH = base64.b64encode(hashlib.sha256(_IMPORT_MAP.encode()).digest()).decode()
CONTENT_SECURITY_POLICY = "; ".join(
    [
        "default-src 'none'",
        f"script-src 'self' 'wasm-unsafe-eval' 'sha256-{_IMPORT_MAP_HASH}'",  # an import map can only be inline
        "worker-src 'self'",
        "connect-src 'self'",
        "style-src 'self'",
        "img-src 'self' blob: data:",
        "manifest-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
)


def web_folder() -> Path:
    """Return the folder that holds page/ and src/: the wheel's copy, or in a checkout the sources themselves."""
    packaged = Path(__file__).with_name("web")
    return packaged if packaged.is_dir() else Path(__file__).parents[3] / "edge_agent" / "web"


@dataclass(frozen=True)
class Asset:
    media_type: str
    content: bytes
    gzipped: bytes

    @classmethod
    def of(cls, media_type: str, content: bytes) -> "Asset":
        return cls(media_type, content, gzip.compress(content, mtime=0))


class Assets:
    """Holds the files in memory, under URLs with a hash of them all, so that a browser may cache them for good."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._stamps = folder, dict[str, object]()
        self.by_url: dict[str, Asset] = {}  # relative to the page, which is itself at ""
        self.refresh()

    def refresh(self) -> None:
        """Read the files again if any has changed, as they do while someone works on a checkout."""
        paths = (path for part in ("page", "src") for path in (self._folder / part).rglob("[!.]*"))
        names = [path.relative_to(self._folder).as_posix() for path in paths if path.suffix in MEDIA_TYPES]
        stamps = {name: stamp_of(self._folder / name) for name in (TEMPLATE, *sorted(names))}
        if stamps == self._stamps:
            return
        contents = {name: (self._folder / name).read_bytes() for name in stamps}
        template = jinja2.Template(contents.pop(TEMPLATE).decode(), autoescape=True)
        digest = hashlib.sha256()
        for name, content in contents.items():
            digest.update(name.encode() + hashlib.sha256(content).digest())
        app_url = f"app/{digest.hexdigest()[:16]}/"
        import_map = Markup(f'<script type="importmap">{_IMPORT_MAP}</script>')
        html = template.render(app=f"./{app_url}", vendor=f"./{VENDOR_URL}", import_map=import_map)
        by_url = {app_url + name: Asset.of(MEDIA_TYPES[Path(name).suffix], data) for name, data in contents.items()}
        self.by_url, self._stamps = by_url | {"": Asset.of("text/html", html.encode())}, stamps
