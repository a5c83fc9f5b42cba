"""An OpenAI-compatible HTTP server. docs/server.md describes it."""
