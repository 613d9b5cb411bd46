"""A SciPy sparse array times a dense one, reached through `matmul`. Read `rows.py` first."""
