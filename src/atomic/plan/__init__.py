"""The steps that a model is written in, and the arena that they work in."""
