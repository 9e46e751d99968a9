"""Config options that we do not implement are refused by name, never ignored."""

from typing import Any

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


def check_divisor(option: str, value: int, total: int) -> None:
    if value < 1 or total % value:
        raise unsupported(option, value, f"divisors of {total}")


def fp8_block_size(quantization: dict[str, Any]) -> tuple[int, int]:
    for name, value in (("quant_method", "fp8"), ("fmt", "e4m3"), ("activation_scheme", "dynamic")):
        if quantization.get(name, value) != value:
            raise unsupported(f"quantization_config's {name}", quantization[name], value)
    match quantization.get("weight_block_size", (128, 128)):
        case int(rows), int(columns) if min(rows, columns) > 0:
            return rows, columns
        case other:
            raise unsupported("weight_block_size", other, "two sizes")
