"""A check that Numba has the private names which `pipeline.py` and `compiler.py` rely on.

An override of a method that Numba has renamed would never be called, and nothing would say so.
"""

import pkgutil

import numba

_PRIVATE_NAMES = (
    "numba._dynfunc:make_function",
    "numba.core.base:BaseContext.call_internal_no_propagate",
    "numba.core.base:BaseContext.load_additional_registries",
    "numba.core.base:BaseContext.post_lowering",
    "numba.core.base:BaseContext.refresh",
    "numba.core.codegen:CPUCodeLibrary._ensure_finalized",
    "numba.core.codegen:CPUCodeLibrary._get_module_for_linking",
    "numba.core.compiler:_make_subtarget",
    "numba.core.llvm_bindings:create_pass_builder",
    "numba.core.lowering:Lower._find_singly_assigned_variable",
    "numba.core.lowering:Lower.lower_function_body",
    "numba.core.lowering:Lower.setup_function",
    "numba.core.typed_passes:PreLowerStripPhis._strip_phi_nodes",
    "numba.core.types:Function.get_call_type",
    "numba.core.typing.context:BaseContext.resolve_value_type",
)


def check_numba() -> None:
    """Raise an `ImportError` that names the first one missing."""
    for name in _PRIVATE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"cpukernels needs {name}, which Numba {numba.__version__} lacks. Install a "
                "version of Numba that cpukernels lists among its requirements, or upgrade "
                "cpukernels."
            ) from error
