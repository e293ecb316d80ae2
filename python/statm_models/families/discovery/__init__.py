"""Slots that are fitted to one video's pretrained features, with no training."""
