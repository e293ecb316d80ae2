"""Videos from files, and the built-in scenes."""
