"""The error for a kernel that cannot be lowered."""

from numba.core.errors import TypingError

from cpukernels.simt.ir.program import Site


class CompileError(TypingError, TypeError):  # type: ignore[misc]
    """A kernel is ill typed, or uses something that the simulator does not offer."""

    site: Site | None = None

    def __init__(self, message: str) -> None:
        super().__init__(message, highlighting=False)  # type: ignore[call-arg]

    @classmethod
    def at(cls, site: Site, message: str) -> "CompileError":
        error = cls(f"{site.file}:{site.line}: {message}\n    {site.text}")
        error.site = site
        return error
