"""The stored index: building it, searching it, and locating photos with it. docs/indexes.md gives the format."""
