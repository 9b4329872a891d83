"""Failures that are told to the user in a few lines, without a traceback."""


class CvglError(Exception):
    """A failure whose message names the cause and what to do about it."""


class InputError(CvglError, ValueError):
    """A fault in the data, recipe or options. The command line exits with 2."""


class TrainingError(CvglError):
    """Training cannot go on: collapse, a non-finite loss, or no pairs. The command line exits with 1."""
