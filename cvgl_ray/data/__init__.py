"""Image collections and what is known about them: reading, decoding, caching and augmenting."""
