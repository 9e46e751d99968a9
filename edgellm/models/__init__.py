"""Our Torch definitions of the model families, and reading their checkpoints."""
