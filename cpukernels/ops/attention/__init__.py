"""Attention over dense, paged and latent caches, and rotary position embeddings.

Read `driver.py` for the loops, `softmax.py` for the step inside them, and then `naive.py`.
"""

from cpukernels.ops.attention.api import attention, mla_attention, paged_append, paged_attention
from cpukernels.ops.attention.rotary import rope

__all__ = ["attention", "mla_attention", "paged_append", "paged_attention", "rope"]
