"""edgellm beside its peers. docs/benchmarks.md gives the method."""

import os

# Here, so that it is set before any engine is imported, and every child process inherits it.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
