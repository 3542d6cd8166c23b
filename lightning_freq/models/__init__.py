"""Backbones, and the classifier that takes pixels in [0, 1]."""
