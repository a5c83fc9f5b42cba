"""Runners execute the compiled models of one model type."""
