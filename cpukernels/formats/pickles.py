"""The version that pickles carry. They name only what `cpukernels.__all__` lists."""

from typing import Any

VERSION = 1  # raised only for a pickle that earlier releases would misread


def versioned(**state: Any) -> dict[str, Any]:
    """An object's state, for pickling."""
    return {"version": VERSION, **state}


def checked_state(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """What was given to `versioned`. A pickle without a version has version 1."""
    if (version := state.get("version", 1)) != VERSION:
        raise ValueError(
            f"{name}: the pickle has version {version!r}, not {VERSION}; upgrade cpukernels"
        )
    return {key: value for key, value in state.items() if key != "version"}
