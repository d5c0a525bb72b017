"""The error that a user can mend."""


class PowerError(Exception):
    """Bad input. The message names the file or value, the cause and the fix."""
