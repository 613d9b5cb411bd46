"""Attention over dense, paged and latent caches, and rotary position embeddings.

Read `driver.py` for the loops, `softmax.py` for the step inside them, and then `scalar.py`.
"""
