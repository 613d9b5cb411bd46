import inspect
import pydoc
import runpy
import typing

import pytest

import cpukernels as ck
from tests.support.checks import ROOT


def test_the_page_is_the_one_that_the_tool_writes():
    tool = runpy.run_path(str(ROOT / "tools" / "write_reference.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "run tools/write_reference.py"
    assert all(f"| `{name}" in tool["page"]() for name in ck.__all__ if callable(getattr(ck, name)))


@pytest.mark.parametrize("name", [x for x in ck.__all__ if inspect.isfunction(getattr(ck, x))])
def test_a_signature_is_short_and_expands_no_alias(name):
    signature = inspect.signature(getattr(ck, name))
    assert "_Supports" not in str(signature)
    assert len(str(signature)) <= 60 * (len(signature.parameters) + 1)


def test_help_shows_the_names_and_the_types_stay():
    assert "attention(q: ArrayLike, k: ArrayLike," in pydoc.plain(
        pydoc.render_doc(ck.attention)
    ).replace("\n    ", " ").replace("( ", "(")
    assert not isinstance(typing.get_type_hints(ck.attention)["q"], str)
