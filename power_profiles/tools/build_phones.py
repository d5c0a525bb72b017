"""Rebuild data/phones.json, and print the medians behind the default device.

Usage: python build_phones.py FOLDER

FOLDER holds power profiles and a SOURCES.tsv with the repository, path and commit of each.
"""

import contextlib
import csv
import json
import sys
from pathlib import Path
from statistics import median

from fedwatt_power import PowerError, read_profile

OUT = Path(__file__).parents[1] / "fedwatt_power/data/phones.json"
MODELS = {
    "google_blueline.xml": "Pixel 3",
    "google_flame.xml": "Pixel 4",
    "google_redfin.xml": "Pixel 5",
    "google_oriole.xml": "Pixel 6",
    "google_panther.xml": "Pixel 7",
    "google_caiman.xml": "Pixel 9 Pro",
    "fairphone_fp4.xml": "Fairphone 4",
    "fairphone_fp5.xml": "Fairphone 5",
}


def main(folder: Path) -> None:
    with (folder / "SOURCES.tsv").open(encoding="utf-8") as file:
        sources = {row["file"]: row for row in csv.DictReader(file, delimiter="\t")}
    powers = {}
    for name in sources:
        with contextlib.suppress(PowerError):
            powers[name] = read_profile(folder / name)
    rows = [
        {"model": model, "source": "{repo}/{path}@{commit}".format(**sources[name])}
        | {key: getattr(powers[name], key) for key in ("cpu_w", "wifi_rx_w", "wifi_tx_w")}
        for name, model in MODELS.items()
    ]
    OUT.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n", "utf-8")

    curves = [power.cpu_w for power in powers.values() if power.cpu_basis == "profile"]
    radios = [power for power in powers.values() if power.wifi_basis == "profile"]
    print(len(curves), "CPU tables:", [median(curve[k] for curve in curves if len(curve) > k) for k in range(5)])
    print(len(radios), "Wi-Fi tables:", median(p.wifi_rx_w for p in radios), median(p.wifi_tx_w for p in radios))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
