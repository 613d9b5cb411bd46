import re

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing import assert_close
from cpukernels.testing.strategies import random_values
from tests.support.checks import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")


def listings(text):
    return re.findall(r"```python\n(?!>>>)(.*?)```", text, re.DOTALL)


def test_every_listing_is_quoted_from_a_ladder():
    ladders = [path.read_text("utf-8") for path in ROOT.glob("cpukernels/ops/*/ladder.py")]
    quotes = [quote for each in listings(PAGE) for quote in each.split("\n\n\n")]
    assert len(quotes) > 20
    assert [x for x in quotes if not any(x in ladder for ladder in ladders)] == []


@pytest.mark.thorough
def test_the_readers_file_is_complete():
    names = {}
    exec("\n".join(listings(PAGE.partition("## Convolution")[0])), names)
    a, b = random_values((13, 40), "f4"), random_values((40, 71), "f4", 1)
    for rung in ("naive", "blocked", "tiled", "packed"):
        names[rung](a, b, c := np.zeros((13, 71), "f4"))
        assert_close(c, ck.matmul, a, b)
