"""Scores for segmentations."""
