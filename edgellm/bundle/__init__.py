"""The bundle folder: its manifest, and reading and writing it safely."""
