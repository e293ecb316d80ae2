"""What the `statm` command does, as functions."""
