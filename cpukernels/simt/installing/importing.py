"""Changes to other packages and to `import`, all of which can be undone."""

import contextlib
import importlib.metadata
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterable, MutableMapping
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

ABSENT: Any = object()


def _put(table: MutableMapping[str, Any], name: str, value: Any) -> Any:
    old = table.pop(name, ABSENT)
    if value is not ABSENT:
        table[name] = value
    return old


class Patches(contextlib.ExitStack[Any]):
    def item(self, table: MutableMapping[str, Any], name: str, value: Any) -> None:
        self.callback(_put, table, name, _put(table, name, value))

    def attributes(self, owner: Any, **values: Any) -> None:
        for name, value in values.items():
            if isinstance(owner, type):
                self.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, value)
            else:
                self.item(vars(owner), name, value)


def _within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


class _Loader:
    """Runs a function in place of a module's code, or after it."""

    def __init__(self, then: Callable[[], None], real: Any = None) -> None:
        self.then, self.real = then, real

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self.real and module.__spec__:
            module.__loader__ = module.__spec__.loader = self.real
            self.real.exec_module(module)
        self.then()


class _Distribution(importlib.metadata.Distribution):
    """What `importlib.metadata` tells of a stand-in: its name and its version."""

    def __init__(self, package: str) -> None:
        self.package = package

    def read_text(self, filename: str) -> str | None:
        version = importlib.import_module(self.package).__version__
        return f"Name: {self.package}\nVersion: {version}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        raise FileNotFoundError(f"the simulator's {self.package} has no file {path}")


class Finder:
    """Answers first for the packages that it has taken over, so that no real module is reached."""

    def __init__(self, patches: Patches) -> None:
        self.patches = patches
        self.packages: dict[str, Callable[[], None]] = {}
        self.kept: dict[str, str] = {}  # real submodules that may load, and their parents' folders
        self.hooks: dict[str, Callable[[], None]] = {}
        self._searching = False
        sys.meta_path.insert(0, self)
        patches.callback(sys.meta_path.remove, self)

    def take_over(self, package: str, serve: Callable[[], None]) -> None:
        """Hide a package. When it is imported, `serve` must `register` what stands in for it."""

        def hide() -> dict[str, ModuleType]:
            return {x: sys.modules.pop(x) for x in list(sys.modules) if _within(x, package)}

        self.patches.callback(sys.modules.update, hide())
        self.patches.callback(hide)
        self.packages[package] = serve

    def register(self, package: str, stand_in: Any, submodules: Iterable[str]) -> None:
        sys.modules[package] = stand_in
        for name in submodules:
            sys.modules[f"{package}.{name}"] = operator.attrgetter(name)(stand_in)

    def after_import(self, name: str, hook: Callable[[], None]) -> None:
        if sys.modules.get(name):
            hook()
        else:
            self.hooks[name] = hook

    def find_distributions(self, context: Any) -> list[_Distribution]:
        return [_Distribution(each) for each in self.packages if each == context.name == "triton"]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.packages:
            loader: Any = _Loader(self.packages[name])
            return ModuleSpec(name, loader, is_package=True)
        spec = None
        if kept := next((each for each in self.kept if _within(name, each)), None):
            spec = PathFinder.find_spec(name, [self.kept[kept]] if name == kept else path)
        if spec is None and any(_within(name, each) for each in self.packages):
            raise ModuleNotFoundError(f"the simulator does not offer {name}", name=name)
        if name in self.hooks and not self._searching:
            self._searching = True
            try:
                spec = spec or importlib.util.find_spec(name)
            finally:
                self._searching = False
            if spec:
                spec.loader = _Loader(self.hooks[name], spec.loader)  # type: ignore[assignment]
        return spec
