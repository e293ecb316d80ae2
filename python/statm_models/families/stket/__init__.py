"""STKET (Pu et al., 2024): scene graphs from video.

A row is a pair of a frame's person and one of its objects. Boxes are (x1, y1, x2, y2) in pixels.
"""
