"""The one builder of HTML and SVG. All text passes through `tag`, which escapes it."""

import html
import os

from cpukernels.files import write_atomically


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """Make an element. An attribute's `_` stands for `-`, and an empty one is left out.

    A keyword of Python's takes an underscore behind it: `class_="wide"`.
    """
    inner = "".join(each if isinstance(each, Markup) else html.escape(each) for each in children)
    pairs = ""
    for key, value in attributes.items():
        if text := f"{value:.1f}" if isinstance(value, float) else str(value):
            pairs += f' {key.rstrip("_").replace("_", "-")}="{html.escape(text)}"'
    return Markup(f"<{name}{pairs}>{inner}</{name}>")


def write_html(path: str | os.PathLike[str], title: str, *body: str, style: str = "") -> None:
    """Write a whole page, which has no script and fetches nothing."""
    head = (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
    )
    text = f"{head}{tag('title', title)}{tag('style', Markup(style))}{tag('body', *body)}</html>\n"
    write_atomically(path, text.encode(errors="xmlcharrefreplace"))
