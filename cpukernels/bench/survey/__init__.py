"""`cpukernels bench --survey`: seeded random calls of every operator, beside the best peer."""
