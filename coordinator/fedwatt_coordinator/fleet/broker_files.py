"""Makes the contents of the files in a fleet's broker folder that follow from its register."""

from pathlib import Path

from fedwatt_coordinator.fleet import mosquitto
from fedwatt_coordinator.fleet.authority import PEM, Authority
from fedwatt_coordinator.fleet.register import Register


def broker_files(register: Register, authority: Authority, folder: Path) -> dict[str, bytes]:
    """Return Mosquitto's trusted authority, revocation list, access rules and configuration, in the order to write."""
    revoked = register.revoked_certificate_holders
    certificate = authority.certificate.public_bytes(PEM)
    excluding = authority.certificate_excluding(user for member in revoked for user in member.users)
    return {
        mosquitto.AUTHORITY_FILE: certificate,
        mosquitto.EXCLUDING_AUTHORITY_FILE: excluding.public_bytes(PEM),
        mosquitto.BROKER_CHAIN_FILE: (folder / mosquitto.BROKER_FILE).read_bytes() + certificate,
        mosquitto.REVOKED_FILE: authority.revocation_list(int(member.serial, 16) for member in revoked),
        mosquitto.RULES_FILE: mosquitto.access_rules(register).encode(),
        # Written last, because it refers to the other files.
        mosquitto.CONFIG_FILE: mosquitto.configuration(register, folder).encode(),
    }
