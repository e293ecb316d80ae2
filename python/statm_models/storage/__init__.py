"""Stored formats. Nothing here knows a family."""
