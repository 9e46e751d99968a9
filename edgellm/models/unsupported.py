"""Config options that we do not implement are refused by name, never ignored."""

from edgellm.errors import EdgellmError, summary


def unsupported(option: str, value: object, choices: object = None) -> EdgellmError:
    shown = repr(value) if len(repr(value)) <= 60 else f"{repr(value)[:57]}..."
    way_out = f"It supports {choices}." if choices else "Use a checkpoint without it."
    return EdgellmError(f"config.json sets {option} to {shown}, which edgellm lacks. {way_out}")


def not_a_model(error: Exception) -> EdgellmError:
    return EdgellmError(f"config.json does not describe a model: {summary(error)}")


def refuse_options(config: object, *names: str) -> None:
    """Stop if the config turns on any of these options."""
    for name in names:
        if value := getattr(config, name, None):
            raise unsupported(name, value)
