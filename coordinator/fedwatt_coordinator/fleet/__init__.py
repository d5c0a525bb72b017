"""Who may join a fleet: its certificate authority, its devices, its registrar, and the Mosquitto that checks them."""
