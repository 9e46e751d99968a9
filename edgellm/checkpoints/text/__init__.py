"""A checkpoint's tokenizer, chat templates and generation settings."""
