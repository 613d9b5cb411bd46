"""The GPUs that can be simulated, and how many blocks fit on one."""
