"""The error that a user can mend."""


class EposError(Exception):
    """Bad input. The message names the file or value, the cause and the fix."""
