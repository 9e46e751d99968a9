"""Running an MLIR bundle on IREE."""
