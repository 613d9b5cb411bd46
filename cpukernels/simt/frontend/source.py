"""Finding a function's syntax tree: in a file, a notebook's cell or a string given to `exec`."""

import ast
import collections
import functools
import linecache
import sys
from types import CodeType, FunctionType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda
_compiled: collections.deque[str | bytes] = collections.deque(maxlen=4096)


@functools.cache
def remember_strings() -> None:
    """From here on, keep the strings that define functions. Python itself forgets them."""

    def listen(event: str, args: tuple[Any, ...]) -> None:
        if event == "compile" and args[1] == "<string>" and isinstance(args[0], str | bytes):
            text = args[0]
            if b"def " in text if isinstance(text, bytes) else "def " in text:
                _compiled.append(text)

    sys.addaudithook(listen)


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> list[Definition]:
    try:
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, Definition)]
    except SyntaxError:
        return []


def _contains(outer: CodeType, code: CodeType) -> bool:
    inner = (each for each in outer.co_consts if isinstance(each, CodeType))
    return outer == code or any(_contains(each, code) for each in inner)


def _text(function: FunctionType) -> str:
    code = function.__code__
    if code.co_filename != "<string>":
        linecache.checkcache(code.co_filename)
        return "".join(linecache.getlines(code.co_filename, function.__globals__))
    for each in (*reversed(_compiled), *sys.orig_argv[1:]):  # the latter for `python -c`
        text = each.decode() if isinstance(each, bytes) else each
        named = any(getattr(x, "name", "<lambda>") == code.co_name for x in _definitions(text))
        if named and _contains(compile(text, "<kernel>", "exec", dont_inherit=True), code):
            return text
    return ""


def defines(node: Definition, code: CodeType) -> bool:
    """Whether Python compiled this code from this node."""
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    body = node.body
    span = (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset)
    starts_here = (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    return starts_here and span in code.co_positions()


def definition(function: FunctionType) -> tuple[Definition, list[str]]:
    """A function's tree, and the lines of the text that it stands in.

    They are kept on the function, so that a later edit of its file does not change it.
    """
    kept = function.__dict__.get("_simt_source")
    if kept is None or kept[0] is not function.__code__:
        text = _text(function)
        nodes = [node for node in _definitions(text) if defines(node, function.__code__)]
        if not nodes:
            raise TypeError(
                f"the source of {function.__name__} cannot be found: define it in a file or a "
                "notebook, or pass it to exec after simt.install()"
            )
        kept = function.__dict__["_simt_source"] = (function.__code__, nodes[0], text.split("\n"))
    return kept[1], kept[2]
