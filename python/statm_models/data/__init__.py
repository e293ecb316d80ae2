"""Data sets, users' videos and the built-in scenes."""
