"""What the lab can train."""
