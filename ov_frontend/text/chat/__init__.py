"""Chat templates: message normalization and sandboxed rendering."""
