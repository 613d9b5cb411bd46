"""A user's own function, named on the command line as FILE:FUNCTION."""

import difflib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np

from cpukernels.tuning.assembly import Loop, loops_in

_RANKS = 1, 2, 3, 4, 5
_LINES = 4  # of an error of Numba's, which may fill pages


class UserKernel(NamedTuple):
    """A function, and its name as the user gave it."""

    name: str
    function: Callable[..., Any]


def cause(error: BaseException) -> str:
    """An error's type and the start of its message, on one line."""
    lines = (each.strip() for each in str(error).splitlines())
    kept = [each for each in lines if each and not each.startswith("Failed in nopython mode")]
    return f"{type(error).__name__}: {' '.join(kept[:_LINES])}"


def _import(path: Path) -> ModuleType:
    """Import a file by the name that `import` would give it, which Numba's cache remembers."""
    root, name = path.parent, path.stem
    while (root / "__init__.py").is_file() and root.name:
        root, name = root.parent, f"{root.name}.{name}"
    known = getattr(sys.modules.get(name), "__file__", None)
    if known and Path(known).resolve() == path:
        return sys.modules[name]
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))  # for the files beside it
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    with redirect_stdout(sys.stderr):  # standard output may be JSON
        spec.loader.exec_module(module)
    return module


def load_kernel(text: str) -> UserKernel:
    """Import FILE:FUNCTION. Any mistake is a ValueError."""
    file, _, name = text.rpartition(":")  # a Windows path has a colon of its own
    if not (file.endswith(".py") and name.isidentifier() and text.isprintable()):
        raise ValueError(f"expected FILE.py:FUNCTION, such as mine.py:my_matmul, got {text!r}")
    if not (path := Path(file).expanduser()).is_file():
        raise ValueError(f"there is no file {file}")
    try:
        module = _import(path.resolve())
    except (Exception, SystemExit) as error:
        raise ValueError(f"importing {file} raised {cause(error)}") from None
    if not hasattr(module, name):
        own = [
            key
            for key, x in vars(module).items()
            if callable(x) and getattr(x, "__module__", None) == module.__name__
        ]
        near = ", ".join(difflib.get_close_matches(name, own) or own)
        raise ValueError(f"{file} has no function {name!r}" + f"; try {near}" * bool(near))
    if not callable(function := getattr(module, name)):
        raise ValueError(f"{text} must be a function, got {type(function).__name__}")
    return UserKernel(text, function)


def _guesses(kernel: UserKernel, dtype: Any, values: Mapping[str, Any]) -> Iterator[Any]:
    """Signatures in which each required parameter without a value is an array, by rising rank."""
    parameters = inspect.signature(kernel.function).parameters
    if unknown := sorted(values.keys() - parameters.keys()):
        raise ValueError(f"{kernel.name} has no {unknown[0]!r}; it takes {', '.join(parameters)}")

    def type_of(p: inspect.Parameter, array: Any) -> Any:
        if p.name in values or p.default is p.empty:
            return numba.typeof(values.get(p.name, array))
        return numba.types.Omitted(p.default)

    for rank in _RANKS:
        yield tuple(type_of(p, np.empty((2,) * rank, dtype)) for p in parameters.values())


def compiled_loops(
    kernel: UserKernel, signature: str | None, dtype: Any, values: Mapping[str, Any]
) -> tuple[str, list[Loop]]:
    """Compile an `@njit` function without running it, and give its argument types and main loops.

    The types are `signature`. Without it, a dtype or values they are the first that the function
    has. Failing that, they are those of the lowest rank that gives it a loop.
    """
    given: Any = kernel.function
    if not numba.extending.is_jitted(given):
        scope = getattr(given, "__globals__", {})
        others = ", ".join(key for key, x in scope.items() if numba.extending.is_jitted(x))
        raise ValueError(
            f"{kernel.name} is not an @njit function" + f"; try {others}" * bool(others)
        )
    # A twin takes any signature, and neither reads nor writes the user's cache.
    twin = numba.jit(locals=given.locals, **given.targetoptions)(given.py_func)
    known = given.signatures[:1] if dtype is None and not values else []
    if signature:
        known = [signature if "(" in signature else f"{signature.rstrip(', ')},"]  # a tuple
    loopless, failures = None, {}
    for types in known or dict.fromkeys(_guesses(kernel, dtype or "float32", values)):
        try:
            twin.compile(types)
        except Exception as error:  # Numba's errors have no one base
            failures[_spelled(types)] = cause(error)
            continue
        found = _spelled(twin.signatures[-1]), loops_in(twin.overloads[twin.signatures[-1]].library)
        if found[1]:
            return found
        loopless = loopless or found
    if loopless:
        return loopless
    tried = "".join(f"\n  ({types}): {why}" for types, why in list(failures.items())[:2])
    raise ValueError(
        f"{kernel.name} does not compile for these types. Name them, as in"
        f' --signature "float32[:, ::1], float32[::1], int64"{tried}'
    )


def _spelled(types: Any) -> str:
    """Argument types, as `--signature` takes them."""

    def one(x: Any) -> str:
        if not isinstance(x, numba.types.Array):
            return str(x)
        axes = [":"] * x.ndim
        if axes and x.layout in "CF":
            axes[-(x.layout == "C")] = "::1"
        return f"{x.dtype}[{', '.join(axes)}]"

    return types if isinstance(types, str) else ", ".join(map(one, types))
