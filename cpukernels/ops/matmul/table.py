"""The algorithms that `matmul` and `linear` share. Among equal costs, the first wins."""

from functools import partial
from typing import Any

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.ops.matmul.batched import batched, many_tiny_products
from cpukernels.ops.matmul.byte_dot import byte_dot, bytes_into_int32
from cpukernels.ops.matmul.dots import both_sides_are_vectors, dots
from cpukernels.ops.matmul.packed import direct, packed, rows_of_b_are_contiguous
from cpukernels.ops.matmul.pair_dot import bfloat16_operands, pair_dot
from cpukernels.ops.matmul.plan import schedule
from cpukernels.ops.matmul.points import points, rows_are_points
from cpukernels.ops.matmul.quantized.float_dot import FLOAT_DOT
from cpukernels.ops.matmul.quantized.integer_dot import codes_are_integers, integer_dot
from cpukernels.ops.matmul.quantized.plan import schedule_quantized
from cpukernels.ops.matmul.rungs import RUNGS
from cpukernels.ops.matmul.scalar import scalar, weight_is_not_packed
from cpukernels.ops.matmul.skinny import (
    few_columns,
    few_rows,
    gemv,
    one_side_is_a_vector,
    skinny,
    tall,
)
from cpukernels.ops.matmul.split_k import small_result, split_k
from cpukernels.ops.matmul.strassen import large_and_contiguous, strassen
from cpukernels.ops.matmul.symmetric import b_is_a_transposed, symmetric
from cpukernels.ops.move.steps import composed

_LAST_RESORT: dict[str, Any] = {"reproducible": False, "reference": True}
PRODUCTS = (
    Algorithm("gemv", partial(schedule, gemv), legal=one_side_is_a_vector),
    Algorithm("direct", partial(schedule, direct), legal=rows_of_b_are_contiguous),
    Algorithm("skinny", partial(schedule, skinny), legal=few_rows),
    Algorithm("tall", partial(schedule, tall), legal=few_columns),
    Algorithm("packed", partial(schedule, packed)),
    Algorithm("split_k", split_k, legal=small_result, reproducible=False),
    Algorithm("batched", batched, legal=many_tiny_products),
    Algorithm("points", partial(schedule, points), legal=rows_are_points),
    Algorithm("byte_dot", partial(schedule, byte_dot), legal=bytes_into_int32),
    Algorithm("pair_dot", partial(schedule, pair_dot), bfloat16_operands, reproducible=False),
    Algorithm("scalar", partial(schedule, scalar), weight_is_not_packed, **_LAST_RESORT),
    *RUNGS,
)

# Those of `matmul`, for real operands.
REAL_PRODUCTS = (
    *PRODUCTS,
    Algorithm("dots", composed(dots), legal=both_sides_are_vectors, reproducible=False),
    Algorithm("symmetric", composed(symmetric), legal=b_is_a_transposed, reproducible=False),
    Algorithm("strassen", strassen, large_and_contiguous, reproducible=False, by_name=True),
)

# Those of `linear` for a quantised weight.
QUANTIZED_PRODUCTS: tuple[Algorithm[Any], ...] = (
    Algorithm(
        "integer_dot",
        lambda p, settings: schedule_quantized(integer_dot(p.product.a.element), p, settings),
        lambda p: codes_are_integers(p.layout),
    ),
    Algorithm("float_dot", partial(schedule_quantized, FLOAT_DOT)),
)
