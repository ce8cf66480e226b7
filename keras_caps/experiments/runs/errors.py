"""The errors that a user can mend, as opposed to bugs."""


class InputError(ValueError):
    """The data, settings or folder given cannot be used; the message says why."""


class Diverged(InputError):
    """Training gave no epoch with a finite loss and validation score."""
