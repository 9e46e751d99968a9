"""Our Torch definitions of the model families."""
