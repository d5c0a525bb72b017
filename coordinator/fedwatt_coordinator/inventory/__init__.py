"""What a service knows of each device over all its runs.

Theory of operation
-------------------
`inventory.db` (database.py) has three sources. The dispatcher tells a `Recorder` of each check-in and change of state,
which it writes in batches (recorder.py). Each run's ledger gives the devices' costs, and the fleet's register their
enrolments (sources.py). Those two are copied again whenever their files have changed, by the service or by whoever
lists the devices (listing.py). A run's figures are replaced as a whole, so nothing is counted twice, and they stay when
its folder is deleted.

An idle device is silent, and costs no write. The service only notes every few seconds that it has its broker, and that
time is the last contact of every device that was online.
"""
