"""One class for each thing that runs an export: its weight layout, passes, files and check."""
