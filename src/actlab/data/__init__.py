"""Reading images and text."""
