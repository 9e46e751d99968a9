"""Comparing a new export with Torch on the same quantized weights, one layer at a time."""
