"""Loaded models, and what runs them."""
