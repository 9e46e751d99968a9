"""The text and chats that calibration and drift run on: reading them, and their token ids."""
