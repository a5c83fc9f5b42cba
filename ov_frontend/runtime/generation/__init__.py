"""Text generation: scheduling, sampling and speculative decoding."""
