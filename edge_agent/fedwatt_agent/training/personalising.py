"""Makes a device's personal model from a run's final one. The agent and the simulator both run this code.

    score the global model -> put in the local tensors, and score -> fine-tune, and score

Fine-tuning is undone if it diverges, or scores clearly worse than the model that it started from. A device that
lacks the memory to score or to fine-tune goes without, and still keeps the model.

Only the scores are sent. The weights stay on the device, so fine-tuning itself needs no row floor.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedwatt_agent.data import Examples
from fedwatt_agent.training import loop
from fedwatt_agent.training.client_session import ClientSession
from fedwatt_agent.training.divergence import has_diverged
from fedwatt_agent.training.row_floor import CountedRows
from fedwatt_agent.training.step_memory import TooLittleMemoryError
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import LocalConfig, Personalisation, PersonalScores, Score

log = logging.getLogger(__name__)

LOSS_TOLERANCE = 0.1  # the share by which fine-tuning may raise the held-out loss


def personalise(
    session: ClientSession, personal: Personalisation, data: Examples | None, held_out: Examples | None, min_rows: int
) -> tuple[list[Array] | None, PersonalScores]:
    """Return all the weights of the personal model, or None if that is just the global one, and the scores.

    Without `data` nothing is trained, and without `held_out` nothing is scored. Raise `TrainingError` if the local
    tensors would be left untrained, as such a model must not replace the one that the device has.
    """

    def scored(weights: Iterable[Array]) -> Score | None:
        try:
            return session.score(held_out, weights, min_rows) if held_out else None
        except TooLittleMemoryError as error:
            log.warning("%s: scoring is %s", session.device, error)
            return None

    own = session.read_local() if personal.local else ()
    weights = list(session.split.with_local(session.read_weights(writable=True), own)) if own else None
    scores = PersonalScores(scored(session.read_weights(writable=True)), scored(weights) if weights else None)
    fine_tuned = None
    if data and personal.fine_tuning and not (own and personal.only_if_untrained):
        rows = CountedRows(data, session.manifest, min_rows)
        try:
            fine_tuned = _trained(session, rows, weights or session.read_weights(writable=True), personal.fine_tuning)
        except loop.DivergedError:
            scores = replace(scores, undone="diverged")
        except TooLittleMemoryError as error:
            log.warning("%s: fine-tuning is %s", session.device, error)
            scores = replace(scores, lacks_memory=True)
        if fine_tuned:
            scores = replace(scores, fine_tuned=scored(fine_tuned))
            if is_clearly_worse(scores.fine_tuned, scores.with_local or scores.as_received):
                scores = replace(scores, undone="worse")
            else:
                weights = fine_tuned
        if scores.undone:
            cause = "diverged" if scores.undone == "diverged" else "made the model clearly worse"
            log.warning("%s: fine-tuning %s, and is undone; lower personal.lr", session.device, cause)
        if fine_tuned and not rows.meets_floor:  # the change in a score says something of the rows that were trained on
            scores = PersonalScores()
    if personal.local and not own and not fine_tuned:
        raise loop.TrainingError("it has not been able to train its local tensors, so the model is of no use to it")
    return weights, scores


def _trained(
    session: ClientSession, rows: CountedRows, weights: Iterable[Array], local: LocalConfig
) -> list[Array] | None:
    """Return the `weights` after training, or None if every label was ignored. Raise `DivergedError` if it diverged."""
    trainer = session.open_trainer()
    losses = session.train(trainer, rows, weights, local)
    if has_diverged(trainer.weights(), *losses):
        raise loop.DivergedError
    return [np.array(array) for array in trainer.weights()] if session.progress.steps else None


def is_clearly_worse(after: Score | None, before: Score | None) -> bool:
    """Return whether a model does clearly worse than another on the same rows. Without both scores, it does not.

    The numbers of right labels decide, if they differ by more than chance: by more than the root of both models'
    mistakes, which bounds the standard error. Otherwise, as for any regression, worse is a loss over 10% higher.
    """
    if after is None or before is None:
        return False
    mistakes = (before.count - before.correct) + (after.count - after.correct)
    if (after.correct - before.correct) ** 2 > mistakes:
        return after.correct < before.correct
    if before.loss is None:
        return False
    return after.loss is None or after.loss > before.loss + LOSS_TOLERANCE * abs(before.loss)
