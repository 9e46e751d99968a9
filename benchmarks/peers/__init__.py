"""Preparing and running each engine that is compared."""
