"""The benchmarks: their `cases`, how to `measure` one, and how to `report` a run."""
