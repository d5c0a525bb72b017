"""Describes how a training step can be taken in micro-batches, with the result of the whole batch."""

from dataclasses import dataclass

from fedwatt_wire.schema import Count, PositiveCount

TARGET = "target"  # the name of the target among the inputs of `Accumulation.divisors`


@dataclass(frozen=True)
class Accumulation:
    """Says that the loss is a sum of terms, each a sum over the rows divided by a number that only the data decides.

    That *divisor* is 1 for a summed loss, the number of rows for a mean, and the number or weight of the labels that
    count for a cross-entropy. If a micro-batch has the same share of every divisor, then the batch's loss and gradient
    are the sums of those of its micro-batches, each times its share.

    `divisors` is an ONNX graph in Base64 that gives the divisors of a batch. It takes `TARGET`, and the model's inputs
    at the positions `inputs` as `d0`, `d1`, ...

    `noise_groups` has a pair (count, power) for each of the manifest's `train_noise`. That array consists of count x
    length ^ power equal groups, each of which has its values in the order of the rows. So it is (1, 0) if the rows are
    the first axis. An array without values for each example is the same for every micro-batch.
    """

    divisors: str
    inputs: tuple[Count, ...]
    noise_groups: tuple[tuple[PositiveCount, Count], ...]
