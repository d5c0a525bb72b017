"""Turns devices' updates into the next version: `checks` admits each update, and `pipeline` combines them.

`uploads` is how the pipeline gets at the updates' arrays, and `sums` is the arithmetic that it shares with aggregators.
"""
