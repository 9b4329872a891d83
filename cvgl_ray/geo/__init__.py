"""Coordinates and distances on the ground."""
