"""Parses a chat reply into reasoning, text and tool calls."""
