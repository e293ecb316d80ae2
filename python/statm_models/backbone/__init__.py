"""Frozen, pretrained vision transformers, whose patch features slot models work on."""
