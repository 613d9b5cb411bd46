"""`breakpoint()` in a kernel: pdb, at the kernel's line and with one thread's variables.

A kernel with a breakpoint is lowered with a stop before each statement, which keeps its variables
alive. pdb traces nothing. It is shown a frame made up for the stop, and its commands to go on only
say at which later stop to open it again.
"""

import bdb
import contextlib
import math
import os
import pdb
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from cpukernels.simt.engine.lanes import Batch, Group
from cpukernels.simt.engine.observer import Observer
from cpukernels.simt.engine.undefined import DEFINED
from cpukernels.simt.ir.builder import Conflict, numbers_in, shown
from cpukernels.simt.ir.program import Instruction, Site

_PACKAGE = str(Path(__file__).parent.parent)
_LANES_IN_A_ROW = 8
# What gives the debugger the terminal while it is open. pytest's plugin sets it.
terminal: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


class Stop(NamedTuple):
    """A place where the debugger may open, and what the names mean there."""

    site: Site
    function: Any
    names: dict[str, Any]
    is_breakpoint: bool


def emit_stop(b: Any, name: str) -> None:
    """Emit a "breakpoint", or a "line" that stepping may stop at."""
    names = {k: x for k, x in b.names.items() if k.isidentifier() and not isinstance(x, Conflict)}
    stop = Stop(b.site, b.frames[-1].function, names, name == "breakpoint")

    def run(group: Group, *values: Any) -> None:
        observers = group.batch.launch.observers
        session = next((each for each in observers if isinstance(each, Session)), None)
        if session is None and stop.is_breakpoint:
            observers.append(session := Session(group.batch.launch))
        if session:
            session.reach(stop, group)

    b.emit(name, run, numbers_in(tuple(names.values())), uses=lambda args, marks: DEFINED)


def _variables(stop: Stop, group: Group, position: int) -> dict[str, Any]:
    thread = group.thread(position)
    places = {"threadIdx": thread.thread, "blockIdx": thread.block}
    return places | {name: shown(value, group, position) for name, value in stop.names.items()}


def _in_a_frame(stop: Stop, variables: dict[str, Any], function: Callable[[], Any]) -> None:
    """Call a function from a frame that stands at the stop's line."""
    code = stop.function.__code__
    call = compile("\n" * (stop.site.line - code.co_firstlineno) + "__stop__()", "", "exec")
    call = call.replace(
        co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=code.co_firstlineno
    )
    exec(call, stop.function.__globals__ | {"__stop__": function}, variables)


class Session(Observer):
    """The debugging of one launch. It follows one thread."""

    def __init__(self, launch: Any) -> None:
        super().__init__(launch)
        self.thread = -1  # numbered over the grid
        self.depth = 0  # stop at the thread's next line that lies within so many calls
        self.awaits_barrier = False
        self.breaks: dict[str, list[int]] = {}  # pdb's, by file

    def position(self, group: Group, thread: int) -> int | None:
        found = np.flatnonzero(group.batch.first_thread + group.lanes == thread)
        return int(found[0]) if len(found) else None

    def barrier(self, group: Group, step: Instruction, args: Sequence[Any]) -> None:
        passes = step.scope != "warp" or step.name == "syncwarp"
        if self.awaits_barrier and passes and self.position(group, self.thread) is not None:
            self.awaits_barrier, self.depth = False, sys.maxsize

    def retire(self, batch: Batch) -> None:
        if 0 <= self.thread - batch.first_thread < batch.size:  # others may stop again
            self.depth, self.awaits_barrier = 0, False

    def reach(self, stop: Stop, group: Group) -> None:
        position, site = self.position(group, self.thread), stop.site
        if self.depth or self.awaits_barrier:  # other threads' breakpoints do not cut in
            if position is None or stop.is_breakpoint or len(site.chain()) > self.depth:
                return
        elif not stop.is_breakpoint and site.line not in self.breaks.get(site.file, ()):
            return
        if sys.breakpointhook is not sys.__breakpointhook__ or os.environ.get("PYTHONBREAKPOINT"):
            _in_a_frame(stop, _variables(stop, group, 0), sys.breakpointhook)
            return
        self.thread = group.batch.first_thread + int(group.lanes[position or 0])
        with terminal():
            while True:  # again whenever another of the threads that stand here is chosen
                thread, self.depth, self.awaits_barrier = self.thread, 0, False
                if (position := self.position(group, thread)) is None:
                    self.depth = sys.maxsize
                    return
                prompt = _Prompt(self, stop, group, position)
                _in_a_frame(stop, _variables(stop, group, position), prompt.open)
                if self.thread == thread:
                    return


class _Prompt(pdb.Pdb):
    """pdb at one stop of one thread."""

    def __init__(self, session: Session, stop: Stop, group: Group, position: int) -> None:
        super().__init__(nosigint=True, readrc=False)
        self.session, self.stop, self.group, self.position = session, stop, group, position
        self.prompt = "(simt) "

    def open(self) -> None:
        self.reset()
        self.message(str(self.group.thread(self.position)))
        self.interaction(sys._getframe(1), None)
        self.session.breaks = {
            self.stop.site.file: self.get_file_breaks(self.canonic(self.stop.site.file))
        }

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        *callers, top = super().get_stack(f, t)[0]
        stack = [each for each in callers if not each[0].f_code.co_filename.startswith(_PACKAGE)]
        return [*stack, top], len(stack)

    def _go(self, depth: int) -> bool:
        self.session.depth = depth
        return True

    def do_step(self, arg: str) -> bool:
        """Go on to this thread's next line, also into a device function."""
        return self._go(sys.maxsize)

    def do_next(self, arg: str) -> bool:
        """Go on to this thread's next line in this function or its callers."""
        return self._go(len(self.stop.site.chain()))

    def do_return(self, arg: str) -> bool:
        """Go on until this thread has left this function."""
        return self._go(len(self.stop.site.chain()) - 1)

    def do_continue(self, arg: str) -> bool:
        """Go on until any thread reaches a breakpoint."""
        return self._go(0)

    def do_barrier(self, arg: str) -> bool:
        """Go on to the first line after this thread's next barrier."""
        self.session.awaits_barrier = True
        return self._go(0)

    def do_quit(self, arg: str) -> bool:
        """Abandon the launch."""
        raise bdb.BdbQuit

    def do_jump(self, arg: str) -> None:
        self.error("a kernel cannot jump")

    do_s, do_n, do_until, do_unt, do_r, do_j = (
        do_step,
        do_next,
        do_next,
        do_next,
        do_return,
        do_jump,
    )
    do_c = do_cont = do_continue
    do_q = do_exit = do_EOF = do_quit

    def do_thread(self, arg: str) -> bool:
        """thread THREAD [BLOCK]: follow another thread. Each is a number, or x,y,z.

        If it does not stand at this line, the kernel goes on until it runs.
        """
        return self._follow(*arg.split())

    def do_block(self, arg: str) -> bool:
        """block BLOCK: follow the first thread of another block, or another program of tiles."""
        return self._follow("0", *arg.split() or [""])

    do_program = do_block

    def _follow(self, *places: str) -> bool:
        launch = self.session.launch
        numbers = list(divmod(self.session.thread, launch.block_size))[::-1]
        try:
            for k, place in enumerate(places or [""]):
                axes, index = (launch.block, launch.grid)[k], list(map(int, place.split(",")))
                sizes = (math.prod(axes),) if len(index) == 1 else axes[: len(index)]
                numbers[k] = int(np.ravel_multi_index(index, sizes, order="F"))
        except (ValueError, IndexError):
            self.error(f"expected a thread of {launch.block}, and perhaps a block of {launch.grid}")
            return False
        old, self.session.thread = self.session.thread, numbers[1] * launch.block_size + numbers[0]
        return old != self.session.thread

    def do_warp(self, arg: str) -> None:
        """warp [EXPRESSION]: its value in each lane of this warp, or that of every number."""
        group, stop = self.group, self.stop
        positions = np.flatnonzero(group.warp == group.warp[self.position]).tolist()
        scopes = [_variables(stop, group, each) for each in positions]
        names = [k for k in stop.names if isinstance(scopes[0][k], np.number | np.bool_)]
        rows = [["lane", *map(str, group.laneid[positions])]]
        try:
            for text in [arg] if arg else names:
                rows.append(
                    [text, *(str(eval(text, stop.function.__globals__ | x)) for x in scopes)]
                )
        except Exception as error:  # whatever the user's expression raises
            self.error(f"{type(error).__name__}: {error}")
            return
        label, width = max(len(x[0]) for x in rows), max(len(y) for x in rows for y in x[1:])
        for start in range(1, len(positions) + 1, _LANES_IN_A_ROW):
            for row in rows:
                cells = (each.rjust(width) for each in row[start : start + _LANES_IN_A_ROW])
                self.message(f"{row[0]:{label}}  {'  '.join(cells)}")

    def do_shared(self, arg: str) -> None:
        """Show this block's shared arrays, with -- for what nothing has written."""
        for name, value in self.stop.names.items():
            if hasattr(value, "buffer"):
                number = shown(value.buffer, self.group, self.position)
                if self.group.batch.buffers[number].space == "shared":
                    self.message(f"{name} = {shown(value, self.group, self.position)}")
