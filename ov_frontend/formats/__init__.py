"""Reading, writing and locating model files."""
