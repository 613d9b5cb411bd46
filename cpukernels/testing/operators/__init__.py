"""For each family of operators: its definitions in NumPy, and how to draw its calls."""
