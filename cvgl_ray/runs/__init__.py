"""A run: its folder, its identity, and the work of taking it through its stages."""
