"""Property tests of your own functions against NumPy, within the operators' documented bounds.

`reference` and `assert_close` need only NumPy. `calls` and `check` need hypothesis, which the extra
`testing` installs. The submodules are private.
"""

from cpukernels.testing.checking import calls, check
from cpukernels.testing.comparing import assert_close, reference

__all__ = ["assert_close", "calls", "check", "reference"]
