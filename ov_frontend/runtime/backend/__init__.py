"""Devices, compilation, and the caches of compiled models and converted weights."""
