"""The KV caches and recurrent states of sequences."""
