"""Calibration: choosing quantized weights and bit widths by their effect on sample text."""
