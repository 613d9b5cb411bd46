"""The single-node cases that the onnx package defines, each at its own tolerance.

Attention, RotaryEmbedding, QuantizeLinear and DequantizeLinear are tested with their families.
"""

import numpy as np
import pytest

from cpukernels.testing.floats import eps
from tests.outside.onnx_operators import OPERATORS
from tests.outside.verdicts import Verdicts

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore")]


def as_arrays(values):
    from onnx import TensorProto, numpy_helper

    return [np.asarray(numpy_helper.to_array(x) if type(x) is TensorProto else x) for x in values]


def run(node, given):
    from onnx.helper import get_attribute_value

    given = iter(given)
    attributes = {each.name: get_attribute_value(each) for each in node.attribute}
    attributes |= {key: x.decode() for key, x in attributes.items() if type(x) is bytes}
    result = OPERATORS[node.op_type](
        *(next(given) if x else None for x in node.input), **attributes
    )
    return result if isinstance(result, tuple) else (result,)


def test_the_cases_of_onnx():
    """Further outputs, such as a norm's statistics, are not compared."""
    from onnx.backend.test.case.node import collect_testcases

    verdicts = Verdicts()
    for case in collect_testcases():
        node, *others = case.model.graph.node if case.model else [None, None]
        if others or node.op_type not in OPERATORS or "_expanded" in case.name:
            continue
        given, outputs = map(as_arrays, case.data_sets[0])
        with verdicts.case(node.op_type, case.name):
            for result, expected in zip(run(node, given), outputs, strict=False):
                assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
                if expected.dtype.kind in "biu":
                    np.testing.assert_array_equal(result, expected)
                    continue
                # ONNX's own runner allows bfloat16 two steps too.
                rtol = 2 * eps("bfloat16") if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(
                    result.astype("f8"), expected.astype("f8"), rtol, case.atol
                )
    verdicts.conclude(OPERATORS)
