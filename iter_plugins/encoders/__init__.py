"""Models that turn text into vectors. torch is imported only when a model needs it."""
