"""What the builders raise and warn."""


class DataError(ValueError):
    """A file cannot be used. The message names it and the cause, never a record."""


class DataWarning(UserWarning):
    """A file can be used, but the result may not be what its user expects."""
