"""16-byte loads and stores for real `numba.cuda`.

Numba tells LLVM only of an element's alignment, so neighbouring loads from an argument never merge.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

_QUAD = types.UniTuple(types.float32, 4)


def _is_row(array: Any, index: Any) -> bool:
    row = (getattr(array, "dtype", None), getattr(array, "ndim", 0), getattr(array, "layout", ""))
    return row == (types.float32, 1, "C") and isinstance(index, types.Integer)


def _pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), context.get_value_type(_QUAD).as_pointer())


@intrinsic
def load4(_: Any, array: Any, index: Any) -> Any:
    """`array[index : index + 4]` as a tuple. The address must be a multiple of 16 bytes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, args), align=16)

    return (_QUAD(array, types.intp), generate) if _is_row(array, index) else None


@intrinsic
def store4(_: Any, array: Any, index: Any, values: Any) -> Any:
    """`array[index : index + 4] = values`. The address must be a multiple of 16 bytes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _pointer(context, builder, signature, args), align=16)
        return context.get_dummy_value()

    return (types.none(array, types.intp, _QUAD), generate) if _is_row(array, index) else None
