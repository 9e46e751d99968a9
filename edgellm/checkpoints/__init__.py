"""Reading Hugging Face checkpoints, from the hub or a folder."""
