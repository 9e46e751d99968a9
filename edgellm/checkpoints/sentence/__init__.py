"""What a folder says of an encoder's embeddings, scores and labels."""
