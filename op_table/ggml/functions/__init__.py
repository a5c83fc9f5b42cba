"""Graph-building functions, under ggml's names. Each module also declares its ops' parameters."""
