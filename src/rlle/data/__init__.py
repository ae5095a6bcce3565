"""From what the user names to batches of pixels."""
