"""Weights as OpenVINO constants."""
