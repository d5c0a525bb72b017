"""What the dispatcher tells a service of its fleet."""

from fedwatt_wire import messages
from fedwatt_wire.aggregators import Status


class Observer:
    """Is told what no task hears of. A service overrides these methods, which must be quick and must not raise."""

    def arrived(self, device: str, hello: messages.Hello) -> None:
        """A device that was offline has checked in."""

    def changed(self, device: str, hello: messages.Hello, state: str) -> None:
        """A device has checked in, or its `state` may have changed, such as to "training for NAME"."""

    def left(self, device: str, state: str, silent_s: float) -> None:
        """A device is offline or revoked, as `state` says. It was last heard `silent_s` ago."""

    def aggregator_reported(self, name: str, status: Status | None) -> None:
        """An aggregator has sent its `status`, or has left if that is None."""

    def logged(self, device: str, record: messages.Log) -> None:
        """A usage record has come for a run that is not being served. It gets no receipt from the dispatcher."""
