"""The messages that devices and the coordinator exchange for training. `docs/protocol.md` is the specification.

A session goes like this:

    coordinator                     device
    Census (to all)     ->
                        <-          Hello
    Noted               ->          is quiet until it has news
    Assign              ->          downloads the files, and trains
                        <-          Offer
    downloads the delta
    Release             ->
                        <-          Log
    Receipt             ->

In a download, the receiver sends `Want` and the sender answers with `Chunk`s. The modules `hardware`, `recipe` and
`results` hold values that messages contain.
"""

from fedwatt_wire.messages.chunks import CHUNK_BYTES, MAX_BLOB_BYTES, MAX_WANTED_CHUNKS, Blob, Chunk, Want
from fedwatt_wire.messages.hardware import (
    Basis,
    Country,
    Device,
    Power,
    Spread,
    Standby,
    Threads,
    UnpricedDevice,
    Watts,
)
from fedwatt_wire.messages.names import DEFAULT_DATASET, NAME, Name
from fedwatt_wire.messages.presence import (
    DECLINED,
    HELLO_EVERY_S,
    MAX_CAPABILITIES,
    MAX_CAPABILITY_CHARS,
    MAX_LISTED,
    Bye,
    Call,
    Census,
    Claim,
    Decline,
    Hello,
    Noted,
    Probe,
    Refusal,
)
from fedwatt_wire.messages.recipe import DEFAULT_LR, Beta, Compression, Encoding, LocalConfig, Personalisation
from fedwatt_wire.messages.results import (
    MAX_TRANSFER_GAP_S,
    RADIO_TAIL_S,
    Ending,
    PersonalScores,
    Score,
    Usage,
    radio_s,
)
from fedwatt_wire.messages.session import SNAPSHOT_EVERY_S, Assign, Log, Offer, Receipt, Release, Stale

__all__ = [
    "CHUNK_BYTES",
    "DECLINED",
    "DEFAULT_DATASET",
    "DEFAULT_LR",
    "HELLO_EVERY_S",
    "MAX_BLOB_BYTES",
    "MAX_CAPABILITIES",
    "MAX_CAPABILITY_CHARS",
    "MAX_LISTED",
    "MAX_TRANSFER_GAP_S",
    "MAX_WANTED_CHUNKS",
    "NAME",
    "RADIO_TAIL_S",
    "SNAPSHOT_EVERY_S",
    "Assign",
    "Basis",
    "Beta",
    "Blob",
    "Bye",
    "Call",
    "Census",
    "Chunk",
    "Claim",
    "Compression",
    "Country",
    "Decline",
    "Device",
    "Encoding",
    "Ending",
    "Hello",
    "LocalConfig",
    "Log",
    "Name",
    "Noted",
    "Offer",
    "PersonalScores",
    "Personalisation",
    "Power",
    "Probe",
    "Receipt",
    "Refusal",
    "Release",
    "Score",
    "Spread",
    "Stale",
    "Standby",
    "Threads",
    "TrainingMessage",
    "UnpricedDevice",
    "Usage",
    "Want",
    "Watts",
    "radio_s",
]

PresenceMessage = Call | Hello | Noted | Census | Probe | Bye | Refusal | Claim
TrainingMessage = PresenceMessage | Assign | Stale | Offer | Release | Log | Receipt | Want | Chunk
