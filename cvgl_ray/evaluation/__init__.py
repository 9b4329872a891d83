"""Retrieval metrics and the protocols of the benchmarks."""
