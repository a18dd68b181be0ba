"""Failures that a user can act on. They are shown as one message, with no traceback."""

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 75


class HvdtrainError(Exception):
    """A run cannot go on, for a reason that the message gives in full."""

    exit_code = EXIT_FAILED


class Interrupted(Exception):
    """All ranks have given up an evaluation, as a signal has waited for too long."""


class Diverged(HvdtrainError):
    """Training has given values that are not finite."""


class InputError(HvdtrainError):
    """A flag, a file or the launch is wrong. The message names which, and the cure."""

    exit_code = EXIT_BAD_INPUT
