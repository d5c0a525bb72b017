"""A mask keeper: the service, run apart from the coordinator, without which no masked update can be read.

`rules` decides what to release, without I/O, for both the service and the simulator. `folder` keeps its key and what it
has released on disk, and `service` answers the coordinator over MQTT.
"""
