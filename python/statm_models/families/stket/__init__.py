"""STKET (Pu et al., 2024): scene graphs from video.

A row is a pair of a frame's person and one of its objects. Boxes are (x1, y1, x2, y2) in pixels.

Rows pass through three stacks of attention layers: SKEL, the spatial knowledge-embedded layer, within a frame; TKEL,
the temporal one, across two neighbouring frames; and STA, spatial-temporal aggregation, along one object's past.
"""
