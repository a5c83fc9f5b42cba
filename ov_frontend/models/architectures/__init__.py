"""One module of graph builders for each family of architectures."""
