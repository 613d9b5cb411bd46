"""Running a program over batches of lanes. It knows observers only by their interface."""
