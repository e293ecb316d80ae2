"""Convolutions with "SAME" padding."""
