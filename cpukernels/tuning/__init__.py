"""Running the operators in order to steer them: tuning, warm-up, sweeps and assembly."""
