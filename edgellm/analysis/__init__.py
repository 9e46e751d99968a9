"""What a model costs, whether it fits a device, and how far a bundle has drifted."""
