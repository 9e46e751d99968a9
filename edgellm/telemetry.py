"""Turning off the usage reports of the libraries that we call."""

import os
import sys


def turn_off() -> None:
    """Each library reads its variable once, as it is imported. A user's own value stands."""
    if "ORT_DISABLE_TELEMETRY" not in os.environ:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        if stop := getattr(sys.modules.get("onnxruntime"), "disable_telemetry_events", None):
            stop()
    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        if constants := sys.modules.get("huggingface_hub.constants"):
            vars(constants)["HF_HUB_DISABLE_TELEMETRY"] = True
