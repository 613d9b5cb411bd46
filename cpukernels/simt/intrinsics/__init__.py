"""The rules for what a kernel may call. Importing a module registers its rules."""

from cpukernels.simt.intrinsics import arithmetic, containers, maths, printing, spaces

__all__ = ["arithmetic", "containers", "maths", "printing", "spaces"]
