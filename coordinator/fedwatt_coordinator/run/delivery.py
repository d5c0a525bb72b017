"""What a served and a simulated delivery share. A delivery is the session in which a device gets the final model."""

from random import Random

from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.engine.stopping import target_reason
from fedwatt_coordinator.run.base import Run
from fedwatt_coordinator.store.session_kinds import DELIVERY_MARK
from fedwatt_coordinator.task.personal import for_final_model
from fedwatt_wire.files import blob_of
from fedwatt_wire.schema import to_json


def has_final_model(run: Run, reason: str | None) -> bool:
    """Return whether a run that stopped for `reason` has a model to send to the devices.

    Version 0 is one only if it meets the target. Otherwise untrained weights would replace the devices' last model.
    """
    stop = run.task.stop
    return bool(stop.deliver and reason and (run.latest.version or reason == target_reason(stop)))


def final_tag(run: Run) -> str:
    """Return a name for the run's latest version as a final model. A device that has that one is not sent it again."""
    identity = run.db.run()["id"], run.bundle.manifest_blob.sha256, run.latest.sha256
    return blob_of(repr(identity).encode()).sha256[:32]


def personal_tag(run: Run) -> str | None:
    """Return a name for the personal models that devices make from the final one, or None without [personal].

    It starts with the `final_tag`, which is all that a device has while it has not yet worked on its data.
    """
    personal = for_final_model(run.task.personal, run.split, run.task.local)
    return f"{final_tag(run)}-{blob_of(to_json(personal).encode()).sha256[:16]}" if personal else None


def delivery_lease(run: Run, prefix: str, number: int, device: str, now_s: float, lease_s: float) -> Lease:
    """Return the lease of a device's delivery. `prefix` and `number` make its name unique."""
    task, version = run.task, run.latest.version
    seed = Random(f"{task.seed}/final/{device}").getrandbits(53)
    name = f"{prefix}{DELIVERY_MARK}{number}"
    return Lease(name, device, version, seed, now_s, now_s + lease_s, task.local_config_for(device), only_scores=True)
