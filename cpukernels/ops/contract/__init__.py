"""`einsum` and its special cases, as steps of `matmul`."""
