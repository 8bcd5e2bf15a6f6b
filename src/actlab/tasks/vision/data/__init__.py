"""Labelled images, from wherever users keep them."""
