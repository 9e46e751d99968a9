"""Export, quantize and run Hugging Face language models on small machines."""

from edgellm import testing
from edgellm.api import export, inspect, load, measure_drift, plan, quantize, trust
from edgellm.errors import EdgellmError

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
