"""What a machine has, and the profiles of those that bundles are built for."""
