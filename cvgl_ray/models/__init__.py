"""Encoders, aggregation heads, panorama projection, CycleGAN and weights on disk."""
