"""Choosing integer weights, and their widths, by what they do to a model running on text."""
