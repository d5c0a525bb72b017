"""The arithmetic and cryptography of privacy, which devices, keepers, the coordinator and the simulator share.

Theory of operation
-------------------

**Differential privacy.** Each update is clipped (`clipping`), and each version's sum gets Gaussian noise. The noise is
correlated across versions, so that most of it cancels in the weights. Nobody can sample real devices at random, so the
guarantee rests on limits that are enforced instead: how often a device takes part, and how far apart
(`participation`). Under those limits, the whole run is a single Gaussian mechanism (`accounting`).

**Secure aggregation.** A device turns its update into integers (`fixed_point`), and adds one pseudorandom mask for each
keeper (`masks`). It seals each mask's seed for that keeper in a ticket (`tickets`). Given the tickets of enough
devices, a keeper releases the sum of its masks, and the coordinator subtracts that from the sum of the uploads.

Nothing here does I/O. `masks`, `tickets` and `upload` need the `cryptography` package, and the rest only NumPy.
"""
