"""Tokenizers, chat templates and incremental detokenization, configured by a GGUF file's metadata."""
