"""What encoders do: embed, rerank, classify, answer and fill in."""
