"""Number formats, and the weights file that holds them."""
