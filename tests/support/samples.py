from fedwatt_wire.messages import Assign, Blob, Device, Power, Recipe

DEVICE = Device("Test phone", "FR", 4, Power((0.1, 1.1, 2.1), 0.5, 1.0, "profile", "profile"))
BLOB = Blob("ab" * 32, 100)


def assign(session="s-1", run="run", lease_s=60):
    return Assign(run, session, 0, BLOB, BLOB, Recipe(), 7, lease_s)
