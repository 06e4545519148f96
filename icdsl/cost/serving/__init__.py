"""The time and memory of one replica that serves a model under continuous batching."""
