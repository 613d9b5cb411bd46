"""`config`: the settings that steer dispatch, local to a thread or an asyncio task."""

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cpukernels.dispatch.layouts import Layout, default_layout, load_layout
from cpukernels.runtime.pool import check_threads, pool


@dataclass
class Settings:
    """What `config`, `profile` and `explain` have asked for. Never changed once made."""

    mode: str = "fast"
    threads: int | None = None
    workspace_limit: int | None = None
    chosen_layout: Layout | None = None
    explaining: bool = False
    dry: bool = False  # whether results are zeros, for which no kernel is compiled or run
    logs: tuple[list[Any], ...] = ()  # of the profiles that are open
    key: str = field(init=False)  # all that a plan depends on; a str remembers its hash
    shortcut_key: str | None = field(init=False)  # None sends a logged call to Python

    def __post_init__(self) -> None:
        layout = self.chosen_layout and self.chosen_layout.sections
        pretence = self.explaining, self.dry
        self.key = repr((self.mode, self.threads, self.workspace_limit, layout, *pretence))
        self.shortcut_key = None if self.logs else self.key

    @property
    def layout(self) -> Layout:
        return self.chosen_layout or default_layout()

    @property
    def reproducible(self) -> bool:
        return self.mode == "reproducible"


SETTINGS = ContextVar("cpukernels.settings", default=Settings())  # noqa: B039
current_settings = SETTINGS.get
# Each is called with a block's settings and True once it has opened, or False once it has closed.
settings_listeners: list[Callable[[Settings, bool], None]] = []


@contextmanager
def changed_settings(**changes: Any) -> Iterator[None]:
    """Give these fields of `Settings` new values within the block."""
    token = SETTINGS.set(settings := replace(current_settings(), **changes))
    try:
        for listener in settings_listeners:
            listener(settings, True)
        yield
    finally:
        SETTINGS.reset(token)
        for listener in settings_listeners:
            listener(settings, False)


@contextmanager
def config(
    *,
    mode: Literal["fast", "reproducible"] | None = None,
    threads: int | None = None,
    workspace_limit: int | None = None,
    layout: str | os.PathLike[str] | None = None,
) -> Iterator[None]:
    """Change settings within a `with` block, for this thread or asyncio task alone.

    A setting that is left out keeps its value.

    Parameters
    ----------
    mode : {"fast", "reproducible"}
        "reproducible" fixes the order of summation, so that a row's bits depend neither on the
        rest of its batch, nor on strides, the layout or, among CPUs with FMA, the vector width.
    threads : int
        The most threads that a call may use.
    workspace_limit : int
        The most bytes of workspace that a call may use, over all of its threads.
    layout : path
        A layout file. What it leaves out comes from the recipe for this machine.

    Examples
    --------
    >>> with ck.config(threads=1, mode="reproducible"):
    ...     ck.get_num_threads()
    1
    """
    changes: dict[str, Any] = {}
    if mode is not None:
        if mode not in ("fast", "reproducible"):
            raise ValueError(f"config: mode must be 'fast' or 'reproducible', got {mode!r}")
        changes["mode"] = mode
    if threads is not None:
        changes["threads"] = check_threads(threads, "config: threads")
    if workspace_limit is not None:
        expected = f"config: workspace_limit must be a count of bytes, got {workspace_limit!r}"
        if not hasattr(workspace_limit, "__index__"):
            raise TypeError(expected)
        if workspace_limit < 0:
            raise ValueError(expected)
        changes["workspace_limit"] = operator.index(workspace_limit)
    if layout is not None:
        changes["chosen_layout"] = load_layout(layout)
    with changed_settings(**changes):
        yield


def get_num_threads() -> int:
    """The most threads that an operator called from here may use.

    Examples
    --------
    >>> with ck.config(threads=3):
    ...     ck.get_num_threads()
    3
    """
    return current_settings().threads or pool.threads
