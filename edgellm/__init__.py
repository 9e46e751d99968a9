"""Export, quantize and run Hugging Face language models on small machines."""

from edgellm import telemetry, testing
from edgellm.api import export, inspect, load, measure_drift, plan, quantize, trust
from edgellm.errors import EdgellmError

telemetry.turn_off()

__all__ = [
    "EdgellmError",
    "export",
    "inspect",
    "load",
    "measure_drift",
    "plan",
    "quantize",
    "testing",
    "trust",
]
