"""Checks the result of a simulated session, as `serve` checks what a real device sends."""

from dataclasses import replace

from fedwatt_coordinator.aggregation.checks import RejectedError, check_offer, check_private_offer, measure_norms
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.run.base import Run
from fedwatt_coordinator.simulation.journal import Outcome
from fedwatt_coordinator.simulation.training import NO_FILE, Result


def outcome_of(run: Run, lease: Lease, result: Result, now_s: float) -> Outcome:
    """Return what to tell the engine of a session that ends at `now_s`. Under masking, its delta must be masked."""
    if result.offer is None:
        return Outcome(result.progress, verdict="failed", detail=result.fault or "")
    manifest, encoding, terms = run.split.shared, run.task.compression.upload, run.terms
    try:
        if terms:
            update = check_private_offer(manifest, encoding, terms, lease, result.offer, NO_FILE)
        else:
            update = check_offer(manifest, encoding, lease, result.offer, now_s)
        if not lease.only_scores and not (terms and terms.masking):
            update = replace(update, norms=measure_norms(manifest, result.delta))
    except RejectedError as error:
        return Outcome(result.progress, bool(result.local), verdict="rejected", detail=str(error))
    return Outcome(result.progress, bool(result.local), update)
