"""The error that a user can mend."""


class FedwattError(Exception):
    """Bad input or surroundings. The message names the file or address, the cause and the fix."""
