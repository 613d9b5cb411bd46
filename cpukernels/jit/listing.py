"""The assembly of an ordinary `@njit` function."""

from typing import Any, NamedTuple


class Listing(NamedTuple):
    """A function and its callees, in the library that Numba compiled or took from a cache."""

    library: Any

    def assembly(self) -> str:
        """List the code, with the comments on loops and spills that `inspect_asm` leaves out."""
        machine = self.library.codegen._tm
        machine.set_asm_verbosity(True)
        return str(machine.emit_assembly(self.library._get_module_for_linking().clone()))
