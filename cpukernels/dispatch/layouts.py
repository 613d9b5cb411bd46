"""Layout files: register tiles, cache blocks and packing, as data."""

import difflib
import functools
import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cpukernels.jit.core import shipped_folder
from cpukernels.simd import TARGET

VERSION = 1
AUTO = "auto"
_LARGEST_FILE = 1 << 20

_BLOCK = (range(1, (1 << 20) + 1), AUTO)
_SWITCH = (True, False, AUTO)

# section -> key -> what is allowed. docs/layouts.md says what each means.
SCHEMA: dict[str, dict[str, tuple[Any, ...]]] = {
    "matmul": {
        "mr": (range(1, 33),),
        "nr_vectors": (range(1, 9),),
        "narrow_mr": (range(1, 33),),
        "mc": _BLOCK,
        "kc": _BLOCK,
        "nc": _BLOCK,
        "pack_a": _SWITCH,
        "pack_b": _SWITCH,
        "alignment": (1, 2, 4, 8, 16, 32, 64, 128),
        "loop_order": ("ir_jr", "jr_ir", AUTO),
    },
    "conv": {"mc": _BLOCK, "kc": _BLOCK, "nc": _BLOCK},
    "attention": {"query_block": _BLOCK, "key_block": _BLOCK},
}


@dataclass(frozen=True, eq=False)
class Layout:
    """A checked layout file, completed by the one for this instruction set."""

    path: Path
    sections: Mapping[str, Mapping[str, Any]]
    tuned: Mapping[str, Any] = field(default_factory=dict)  # see `tunings.py`

    def get(self, section: str, key: str, automatic: Any = None) -> Any:
        """A value; `automatic` where the file leaves the choice to us."""
        value = self.sections[section].get(key, AUTO)
        return automatic if value == AUTO else value

    def changed(self, section: str, **values: Any) -> "Layout":
        """Make a copy with other values in one section, checked as those of a file are."""
        merged = {**self.sections[section], **_check_section(section, values)}
        return Layout(self.path, {**self.sections, section: merged})


@functools.cache
def default_layout() -> Layout:
    """The recipe for this instruction set."""
    path = shipped_folder() / f"{TARGET.isa}.toml"
    return _read(path)


def load_layout(path: str | os.PathLike[str]) -> Layout:
    """Read a user's file. A mistake raises ValueError naming the file, the key and the choices."""
    file = Path(path).expanduser()
    given, default = _read(file), default_layout().sections
    sections = {name: {**default[name], **given.sections[name]} for name in SCHEMA}
    return Layout(file, sections, given.tuned)


def layout_text(layout: Layout, tuned: Mapping[str, Any] | None = None) -> str:
    """The file from which `load_layout` gives this layout back."""
    tables = {**layout.sections}
    if tuned:
        key = dict(tuned["key"])
        tables["tuned"] = {name: value for name, value in tuned.items() if name != "key"}
        tables["tuned.key"], tables["tuned.key.arguments"] = key, key.pop("arguments")
    lines = [f"version = {VERSION}"]
    for name, table in tables.items():
        lines += ["", f"[{name}]", *_pairs(table)] if table else []
    return "\n".join(lines) + "\n"


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [f"{key} = {_as_toml(value)}" for key, value in table.items()]


def read_toml(path: Path) -> dict[str, Any]:
    """A file as editors save it. A mistake raises ValueError, to which the caller adds the path."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise ValueError("it is longer than the limit of 1 MiB")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid TOML: {error}") from None


def _read(path: Path) -> Layout:
    try:
        return _check(path, read_toml(path))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"layout {path}: {error}") from None


def _check(path: Path, document: dict[str, Any]) -> Layout:
    tables = _known_keys(document, ["version", *SCHEMA, "tuned"], "at the top")
    if "version" not in tables:
        raise ValueError(f"'version' is missing; begin the file with: version = {VERSION}")
    _check_value("version", tables.pop("version"), (VERSION,))
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise ValueError(f"'{name}' must be a section, headed [{name}]")
    sections = {name: _check_section(name, tables.get(name, {})) for name in SCHEMA}
    return Layout(path, sections, tables.get("tuned", {}))


def _check_section(name: str, table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _check_value(f"{name}.{key}", value, SCHEMA[name][key])
        for key, value in _known_keys(table, list(SCHEMA[name]), f"in [{name}]").items()
    }


def _spelling(word: str) -> str:
    return word.strip().lower().replace("-", "_")


def _known_keys(table: dict[str, Any], allowed: list[str], where: str) -> dict[str, Any]:
    known = {}
    for written, value in table.items():
        key = _spelling(written)
        if key not in allowed:
            homes = [f"it belongs under [{name}]" for name in SCHEMA if key in SCHEMA[name]]
            near = [f"did you mean '{each}'?" for each in difflib.get_close_matches(key, allowed)]
            hint = "".join(f" ({each})" for each in (homes + near)[:1])
            raise ValueError(
                f"unknown key {written!r} {where}{hint}; allowed: {', '.join(allowed)}"
            )
        if key in known:
            raise ValueError(f"'{key}' stands twice {where}")
        known[key] = value
    return known


def _check_value(key: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    clean = _spelling(value) if isinstance(value, str) else value
    for choice in allowed:
        if isinstance(choice, range) and type(clean) is int and clean in choice:
            return clean
        if type(clean) is type(choice) and clean == choice:
            return clean
    raise ValueError(f"{key} = {_as_toml(value)}; allowed: {', '.join(map(_as_toml, allowed))}")


def _as_toml(value: Any) -> str:
    if isinstance(value, range):
        return f"a whole number from {value[0]} to {value[-1]}"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return f"[{', '.join(map(_as_toml, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    return str(value).lower() if isinstance(value, bool) else str(value)
