"""The one error that users see."""


class EdgellmError(Exception):
    """A fault that the user can mend. Its message names the cause and the way out."""


def summary(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 240 else text[:237] + "..."
