"""Smaller files that lose less. Internal: the public interface is `atomic quantize`."""
