"""The layers: one `nn.Module` to a file, named after it, and the helpers that they share."""
