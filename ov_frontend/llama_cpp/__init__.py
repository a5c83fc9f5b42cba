"""Graphs from a running llama.cpp, through ctypes. docs/llama-cpp.md describes the route."""
