"""Interpolation: a signal, an image or a volume at another size."""
