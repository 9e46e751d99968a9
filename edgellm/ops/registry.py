"""Turning a plain function into an op that capture keeps whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch.library import custom_op

# Each op's plain function, through which autograd can see.
DEFINITIONS: dict[Any, Callable[..., Any]] = {}


def define(function: Callable[..., Any]) -> Any:
    op = custom_op(f"edgellm::{function.__name__}", function, mutates_args=())
    DEFINITIONS[getattr(torch.ops.edgellm, function.__name__).default] = function
    return op
