"""A green schedule for real agents."""

import time
from datetime import datetime, timezone


def schedule_keys(fleet):
    """France's clean hours are now, and India's in five hours."""
    slot = int(time.time() // 1800)
    for country, clean in ("FR", range(4)), ("IN", range(10, 14)):
        times = (datetime.fromtimestamp((slot + at) * 1800, timezone.utc).isoformat() for at in range(60))
        rows = (f"{when},{10 if at in clean else 900}" for at, when in enumerate(times))
        (fleet.folder / f"{country}.csv").write_text("\n".join(["time,carbon_intensity", *rows]))
    return {"carbon": {"intensity": ["FR=FR.csv", "IN=IN.csv"]}, "schedule": {"min_devices": 1}}
