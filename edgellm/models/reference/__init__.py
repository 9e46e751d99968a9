"""Running a Torch definition while its weights stay on disk."""
