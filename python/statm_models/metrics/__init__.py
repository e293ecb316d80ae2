"""Scores for segmentations, predicted frames and scene graphs."""
