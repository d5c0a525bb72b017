"""What agents and the coordinator share: messages, topics, transfers and the bundle format."""

from fedwatt_wire.errors import FedwattError

__all__ = ["FedwattError"]
