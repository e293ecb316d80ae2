"""What `statm demo` does: a short training run, its score and an animation."""
