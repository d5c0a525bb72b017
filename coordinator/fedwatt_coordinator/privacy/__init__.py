"""The coordinator's side of [privacy]. `fedwatt_privacy` has the theory of operation.

`planning` derives a run's `Plan` from its task and the size of its fleet, and `statement` puts that into words. The
plan is then carried out by built-in parts of the algorithm (`PrivateRounds` and `ClipAndNoise`) and, under masking, by
`run/unmasking.py` and the keepers. `noise` draws the noise, and `noise_store` keeps its buffers across restarts.

In a service, `totals` adds up each device's epsilon over all runs, and `budget` keeps a run within a limit on that.
"""
