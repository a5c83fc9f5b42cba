"""Exports models as directories of OpenVINO IRs."""
