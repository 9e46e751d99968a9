"""The one error that users see, and the kinds of it that the server tells apart."""

import logging
from numbers import Integral


class EdgellmError(Exception):
    """A fault that the user can fix. Its message names the cause and the way out."""


class TooLong(EdgellmError):
    """A prompt is past the model's context."""


class NoRoom(EdgellmError):
    """There is too little free memory for a sequence."""


class TooCostly(EdgellmError):
    """A constraint has used up the time, memory or stack that it may take."""


class RunFailed(EdgellmError):
    """The runtime or the bundle failed, through no fault of the input."""


def notice(message: str) -> None:
    """Tell the user of a choice made for them. It goes to stderr, unless they set up logging."""
    logging.getLogger("edgellm").warning("%s", message)


def summary(error: BaseException | str) -> str:
    """Another library's error, short enough to quote in ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    # ONNX Runtime gives the cause last, after file names and C++ signatures.
    return text if len(text) <= 240 else f"{text[:100]} ... {text[-135:]}"


def missing_extra(purpose: str, package: str | None, extra: str) -> EdgellmError:
    return EdgellmError(
        f"{purpose} needs {package}, which comes with edgellm's `{extra}` extra. In edgellm's "
        f'source folder, run `pip install ".[{extra}]"`.'
    )


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if not isinstance(value, Integral) or int(value) < least or (most and int(value) > most):
        limits = f"from {least} to {most:,}" if most else f"of {least} or more"
        raise EdgellmError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(value)


def one_of(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise EdgellmError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")
