"""Lets go of a refused message at once."""


def drop_frames(*errors: BaseException) -> None:
    """An error has the frames that it went through, and those have the message and the error.

    The collector scans an object only once, so it would miss that cycle for a message that took
    a while, and each such refusal would leak up to 100 MiB. An error that a job keeps would also
    keep all that those frames refer to.
    """
    for error in errors:
        error.__traceback__ = error.__context__ = error.__cause__ = None
