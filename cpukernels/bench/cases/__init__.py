"""The table of benchmark cases: one module for each family, with a function `cases`."""

import importlib
import pkgutil

from cpukernels.bench.measure.case import Case


def cases_by_family() -> dict[str, list[Case]]:
    """The cases of each module here. Listing them makes no arrays and imports no peer."""
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {name: list(importlib.import_module(f"{__name__}.{name}").cases()) for name in names}


def all_cases() -> list[Case]:
    """Every case that has a speed target, and a few that have none."""
    return [case for cases in cases_by_family().values() for case in cases]
