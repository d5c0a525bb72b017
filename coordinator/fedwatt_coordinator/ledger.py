"""What a session cost, and what to assume when its device never says."""

from dataclasses import dataclass

from fedwatt_coordinator.settings import Carbon
from fedwatt_power.countries import grid_of
from fedwatt_power.model import co2e_g, compute_energy_j, network_energy_j
from fedwatt_wire.messages import Device, Offer, Usage


@dataclass(frozen=True)
class Price:
    compute_j: float
    download_j: float
    upload_j: float
    download_network_j: float
    upload_network_j: float
    g_per_kwh: float

    @property
    def co2e_g(self) -> float:
        network_j = self.download_network_j + self.upload_network_j
        return co2e_g(self.compute_j + self.download_j + self.upload_j + network_j, self.g_per_kwh)


def price(device: Device, usage: Usage, carbon: Carbon) -> Price:
    return Price(
        compute_energy_j(device.power.cpu_w, usage.compute_s, usage.cpu_s),
        device.power.wifi_rx_w * usage.download_s,
        device.power.wifi_tx_w * usage.upload_s,
        network_energy_j(usage.download_bytes, carbon.network_nj_per_bit),
        network_energy_j(usage.upload_bytes, carbon.network_nj_per_bit),
        grid_of(device.country).g_per_kwh,
    )


def server_energy_j(cpu_s: float, carbon: Carbon) -> float:
    return cpu_s * carbon.server_core_w * carbon.server_pue


@dataclass
class Sighting:
    """What the coordinator itself saw of a session, on the run's clock."""

    started_s: float
    downloaded_s: float
    download_bytes: int = 0
    offer: Offer | None = None
    offered_s: float = 0.0
    uploaded_s: float = 0.0
    upload_bytes: int = 0
    left_s: float | None = None

    def impute(self, device: Device, usual: Usage | None, now_s: float) -> Usage:
        """Transfers as seen. Compute lasts until the offer; without one, until the device left or the lease
        ended, but no longer than in the device's `usual` session, its last complete one."""
        ended_s = self.offered_s if self.offer else self.left_s or now_s
        compute_s = max(ended_s - self.downloaded_s, 0.0)
        busy_cores = float(device.threads)
        if usual and usual.compute_s:
            busy_cores = min(usual.cpu_s / usual.compute_s, busy_cores)
            compute_s = compute_s if self.offer else min(compute_s, usual.compute_s)
        return Usage(
            download_s=self.downloaded_s - self.started_s,
            compute_s=compute_s,
            upload_s=self.uploaded_s - self.offered_s,
            cpu_s=compute_s * busy_cores,
            download_bytes=self.download_bytes,
            upload_bytes=self.upload_bytes,
            examples=self.offer.examples if self.offer else 0,
            steps=self.offer.steps if self.offer else 0,
            loss=self.offer.loss if self.offer else None,
        )
