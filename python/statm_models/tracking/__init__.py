"""What all models that turn a video into slots share: the loop over frames, their data, scores and outputs.

Shapes: B batch, T frames, N slots, D slot width.
"""
