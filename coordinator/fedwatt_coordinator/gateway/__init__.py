"""The gateway: one HTTPS address through which browsers join a fleet and reach its broker."""
