"""From a Python function's source to a typed program."""
