"""Looks for the classification heads of a model, and chooses the one whose accuracy is reported.

A *head* is a tensor of scores that the loss trains to predict labels. A model may have none, one or several. Heads
are found by calling the loss on made-up scores and labels, which a `LossProbe` does, and looking at its gradients.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedwatt_export.classification.candidates import candidates
from fedwatt_export.classification.classifier import Classifier
from fedwatt_export.classification.head import Head
from fedwatt_export.classification.ignored_labels import with_ignored_labels
from fedwatt_export.classification.loss_probe import LossProbe, RejectedError, WatchedLoss
from fedwatt_export.classification.own_loss import label_inputs, replayed_loss, run_scored
from fedwatt_export.inspection.example import TRACED_BATCH, tensors_in
from fedwatt_export.inspection.model_runner import ModelRunner

# Runs the model on a batch, and returns the tensors that a probe has for that batch.
_Run = Callable[[Sequence[Tensor]], list[Tensor]]


def find_classifier(runner: ModelRunner) -> Classifier | None:
    """Return how the model's output predicts its labels. None if it does not, or if no head is the main one."""
    searches: list[Callable[[ModelRunner], Classifier | None]] = [] if runner.passes_labels else [_search_users_loss]
    if runner.passes_labels or label_inputs(runner):
        searches += [partial(_search_own_loss, in_model=in_model) for in_model in (False, True)]
    for search in searches:
        # `RejectedError` means that the loss failed on the made-up values.
        with torch.random.fork_rng(devices=[]), runner.fresh_state(training=False).active(), suppress(RejectedError):
            torch.manual_seed(0)
            if classifier := search(runner):
                return classifier
    return None


def _search_users_loss(runner: ModelRunner) -> Classifier | None:
    """Look for the main head by calling `loss_fn` on the model's output."""

    def outputs(batch: Sequence[Tensor]) -> list[Tensor]:
        return tensors_in(runner.call(batch))

    def outputs_and_scores(batch: Sequence[Tensor]) -> list[Tensor]:
        watched = WatchedLoss(runner.loss_fn)
        watched(runner.call(batch), batch[-1])
        return watched.tensors

    batch = runner.example.batch()
    probe = LossProbe(runner.loss_fn, runner.run(batch)[1], batch[-1], runner.example.tensors[-1])
    heads = _find_heads(runner, probe, range(probe.output_count), outputs)
    if len(heads) != 1:
        # The loss may compute scores of its own, as by adding two of the model's outputs. If the output's heads get
        # no gradient once those scores are held fixed, then those scores are the real heads.
        made_in_loss = _find_heads(runner, probe, range(probe.output_count, len(probe.tensors)), outputs_and_scores)
        if not any(head.is_active(head.gradient_beside(made_in_loss)).any() for head in heads):
            heads = made_in_loss
    main = _main_head(heads)
    return with_ignored_labels(main) if main else None


def _search_own_loss(runner: ModelRunner, in_model: bool) -> Classifier | None:
    """Look for the main head of a model that sees its labels: in its output or, with `in_model`, within it."""
    batch = runner.example.batch()
    probe = LossProbe(*replayed_loss(runner, batch, in_model), batch[-1], runner.example.tensors[-1])
    heads = _find_heads(runner, probe, range(probe.output_count), lambda batch: run_scored(runner, batch, in_model)[1])
    main = _main_head(heads)
    classifier = with_ignored_labels(main) if main else None
    return replace(classifier, is_made_in_model=in_model) if classifier else None


def _perturbed_tensors(runner: ModelRunner, sign: int, run: _Run) -> list[Tensor]:
    """Call `run` on a batch of another size, and on weights far from the initial ones.

    The size shows which axis is the batch's. The weights show whether the scores are always probabilities.
    `sign`, 1 or -1, is the direction in which the weights move.
    """
    state, generator = runner.fresh_state(training=False), torch.Generator().manual_seed(0)
    rows = 2 if runner.example.has_large_rows else TRACED_BATCH + 1
    with torch.no_grad(), state.active():
        for name in runner.trained:
            state.tensors[name] += 3 * sign * torch.randn(state.tensors[name].shape, generator=generator)
        with suppress(Exception):  # a model may reject such values, and then runs on its initial weights
            return run(runner.example.batch(rows))
    with runner.fresh_state(training=False).active():
        return [tensor.detach() for tensor in run(runner.example.batch(rows))]


def _find_heads(runner: ModelRunner, probe: LossProbe, indices: range, run: _Run) -> list[Head]:
    """Return the heads among the probe's tensors at `indices`. `run` gives the tensors up to the last of those."""
    if not indices:
        return []
    perturbed = [_perturbed_tensors(runner, sign, run) for sign in (1, -1)]
    if any(len(tensors) != indices.stop for tensors in perturbed):
        return []  # the number of tensors varies between runs, so an index does not identify one
    heads = []
    # A tensor that appears several times is tried only once.
    distinct = {id(probe.tensors[at]): at for at in indices if probe.tensors[at].is_floating_point()}
    for index in distinct.values():
        scores = probe.tensors[index].detach()
        with suppress(RejectedError):
            if probe.gradient(index, scores, probe.target).any():
                options = candidates(index, scores, [tensors[index] for tensors in perturbed], probe.target)
                tried = (Head(probe, candidate) for candidate in options)
                # A candidate is a guess at how the scores line up with the labels. Keep the first right one, or None.
                heads.append(next(filter(Head.predicts_labels, tried), None))
    return [head for head in heads if head]


def _main_head(heads: list[Head]) -> Head | None:
    """Return the head whose accuracy is reported, or None if there is no clear choice.

    Of several heads for the same labels, as with an auxiliary head, that is the one with the largest gradient. There is
    no choice if the heads predict different labels, or if the two largest gradients are within 5% of each other.
    """
    if len(heads) < 2:
        return heads[0] if heads else None
    if len({(head.candidate.first_label, head.candidate.span) for head in heads}) > 1:
        return None
    gradient_sizes = {head: float(head.gradient_beside(heads).abs().sum()) for head in heads}
    main, second, *_ = sorted(heads, key=gradient_sizes.__getitem__, reverse=True)
    return None if math.isclose(gradient_sizes[main], gradient_sizes[second], rel_tol=0.05) else main
