"""Reading the TOML files that users write."""

import sys
from pathlib import Path
from typing import Any

from fedwatt_wire import FedwattError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_TOML_BYTES = 2**20


def read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise FedwattError(f"{path}: larger than {MAX_TOML_BYTES} bytes; give {what} in TOML")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise FedwattError(f"{path}: {error.strerror}; give the path of {what}") from None
    except (ValueError, RecursionError) as error:
        raise FedwattError(f"{path}: {error}; it must be TOML, saved as UTF-8") from None
