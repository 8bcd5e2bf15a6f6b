"""Next-byte prediction with a small GPT."""
