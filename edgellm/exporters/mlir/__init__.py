"""From a capture to MLIR. Each op is written out in plain Torch, and torch-mlir imports that."""
