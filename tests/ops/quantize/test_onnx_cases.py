import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.quantized import codes_of
from tests.ops.quantize.weights import AFFINE, CODES


def onnx_cases(operator):
    """Those of ONNX's own cases that are in one of our formats."""
    from onnx import TensorProto, helper, numpy_helper
    from onnx.backend.test.case.node import collect_testcases

    formats = {np.dtype(CODES[x][0]).name: x for x in AFFINE if x != "int4"} | {"int4": "int4"}
    for case in collect_testcases(None):
        node = case.model.graph.node[0]
        if node.op_type == operator and len(case.model.graph.node) == 1:
            inputs, (result,) = (
                [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in part]
                for part in case.data_sets[0]
            )
            given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            options = dict(zip(("scale", "zero_point"), inputs[1:], strict=False))
            if np.size(inputs[1]) > 1:
                options |= {"axis": given.get("axis", 1), "block": given.get("block_size") or None}
            codes = result if operator == "QuantizeLinear" else inputs[0]
            if codes.dtype.name in formats:
                yield formats[codes.dtype.name], inputs[0], result, options


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
def test_the_cases_of_onnx():
    quantizing, dequantizing = map(list, map(onnx_cases, ("QuantizeLinear", "DequantizeLinear")))
    for cases in (quantizing, dequantizing):
        assert {case[0] for case in cases} >= set(AFFINE) - {"int8"}
    for format, x, expected, options in quantizing:
        codes = codes_of(ck.quantize(x, format, **options))
        np.testing.assert_array_equal(codes.astype("f4"), expected.astype("f4"))
    for format, codes, expected, options in dequantizing:
        data = ck.quantize(codes.astype("f4"), format, scale=1).data
        q = ck.Quantized.from_blocks(data, format, codes.shape, **options)
        np.testing.assert_array_equal(ck.dequantize(q, expected.dtype), expected)
