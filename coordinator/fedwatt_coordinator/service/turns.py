"""Answers the dispatcher when it offers a task a device that has come free."""

from collections.abc import Callable

from fedwatt_coordinator.engine import Engine


class Turns:
    """Keeps as many of the offered devices as the engine's next sessions will need, and passes the others on.

    `pass_on` and `keep` are those of the `FleetPort`.
    """

    def __init__(self, engine: Engine, pass_on: Callable[[str], None], keep: Callable[[str], None]) -> None:
        self._engine, self._pass_on, self._keep = engine, pass_on, keep
        self._is_kept: dict[str, bool] = {}  # in the order of the offers; False for one that has had no answer

    def offer(self, device: str) -> None:
        self._is_kept[device] = False

    def use(self, device: str) -> None:
        """Note that the engine has reserved a device, which is an answer too."""
        self._is_kept.pop(device, None)

    def answer(self) -> None:
        """Answer the new offers, and give back the devices that are no longer needed. Let the engine act first."""
        wanted = self._engine.devices_needed_next if self._is_kept else 0
        for device, is_kept in list(self._is_kept.items()):
            if wanted > 0 and self._engine.pool.is_available(device):
                wanted -= 1
                if not is_kept:
                    self._is_kept[device] = True
                    self._keep(device)
            else:
                del self._is_kept[device]
                self._pass_on(device)
