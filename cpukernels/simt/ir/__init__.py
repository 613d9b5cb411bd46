"""A lowered kernel: typed instructions in blocks, and the builder that emits them."""
