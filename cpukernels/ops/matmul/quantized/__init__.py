"""Products with a quantised weight: two more micro-kernels for the five loops."""
