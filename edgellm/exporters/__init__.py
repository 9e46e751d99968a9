"""From a Torch definition to a bundle."""
