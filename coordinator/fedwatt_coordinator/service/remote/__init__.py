"""The coordinator's side of aggregators, for one run. `fedwatt_coordinator.aggregator` has their own side.

Theory of operation
-------------------
The coordinator still decides everything, and hears every message but `Want` and `Chunk`. It *places* each session on
the aggregator with the least load, and sends the device its `Assign` once that has confirmed. When the device offers
its update, the coordinator checks the claims and orders the upload. The aggregator checks the bytes, keeps them, and
reports their norms. For a version, all holders but one hand their partial sums to the last, and the coordinator fetches
only its total. Likewise it sends each file only to one aggregator, the *relay*, from which the others fetch it.
With the aggregators that it has started itself, those files pass through a shared folder instead; see `exchange`.

Any message may be lost, so both sides repeat their state. Every `Orders` lists the numbers of all the placements and
jobs that are still needed. The aggregator drops the rest, and reports any that it does not know, as after a restart.

An open session whose aggregator is gone, or does not know it, is placed anew under a new number. Its device notices
only a pause. An update that is already held cannot move. If its holder does not come back with it in time, the version
is made without it. While no aggregator has room, no session starts.
"""
