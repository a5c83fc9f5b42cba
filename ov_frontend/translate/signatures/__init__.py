"""The inputs and outputs that a converted model exposes, one module for each signature."""
