"""A fleet's identity: its certificate authority, its members, and the Mosquitto that admits them."""
