"""The tokenizer algorithms, one for each value of `tokenizer.ggml.model`."""
