"""Records the scores that a device sends for its personal model. `report/personal.py` compares them."""

import logging

from fedwatt_coordinator.aggregation.checks import RejectedError, check_statistics
from fedwatt_coordinator.run.base import Run
from fedwatt_coordinator.run.evaluation import metrics_of
from fedwatt_wire.messages import PersonalScores

log = logging.getLogger(__name__)


def record(run: Run, tag: str, device: str, scores: PersonalScores) -> None:
    """Store the metrics of each of a device's models. `tag` names the final model and the way it was personalised."""
    try:
        for each in filter(None, (scores.as_received, scores.with_local, scores.fine_tuned)):
            check_statistics(run.bundle.manifest, each)
    except RejectedError as error:
        log.warning("%s: its personal scores are left out, as %s", device, error)
        scores = PersonalScores()
    own = scores.fine_tuned or scores.with_local or scores.as_received
    by_model = {"global": scores.as_received, "local": scores.with_local, "personal": own}
    metrics = {model: metrics_of([score], run.parts.metrics) for model, score in by_model.items() if score}
    count = scores.as_received.count if scores.as_received else 0
    undone = "memory" if scores.lacks_memory else scores.undone
    run.db.set_personal_scores(device, run.latest.version, tag, count, metrics, undone)
