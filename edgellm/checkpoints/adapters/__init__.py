"""PEFT adapters, merged into a checkpoint's tensors as they are read."""
