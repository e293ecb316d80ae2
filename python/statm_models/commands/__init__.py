"""The package's entry points, a file for each: those of the `statm` command, and create, load and save."""
