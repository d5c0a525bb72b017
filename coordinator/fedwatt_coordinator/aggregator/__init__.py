"""`fedwatt aggregator`: a process that serves downloads, takes uploads and sums them, for all of a fleet's runs.

It decides nothing, and does only what the `Orders` of each run say. `fedwatt_coordinator.service.remote` starts with
the theory of operation. Its folder holds private data, and only while a run needs it:

    runs/RUN/INSTANCE/files/SHA256                      the bundle, weights, requests and sums
    runs/RUN/INSTANCE/updates/NUMBER_SHA256_SESSION     the updates that it holds, which outlast a crash
"""
