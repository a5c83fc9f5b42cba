"""From a ggml graph to an OpenVINO model."""
