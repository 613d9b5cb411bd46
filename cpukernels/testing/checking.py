"""`calls` and `check`. They import hypothesis only when they are called."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cpukernels.dispatch.signature import defaults_of
from cpukernels.runtime.arrays import ABSENT
from cpukernels.runtime.dtypes import as_dtype
from cpukernels.runtime.options import whole_between
from cpukernels.testing.comparing import assert_expected, expected_of
from cpukernels.testing.memory import poisoned, strided
from cpukernels.testing.table import ROWS, operator_name

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

Call = tuple[tuple[Any, ...], dict[str, Any]]


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list | range) else (value,)


def _ranks(name: str, ndim: Any, fixed: Mapping[str, Any]) -> tuple[int, ...]:
    """Those that were asked for, or else all that have the fixed axes."""
    known = ROWS[name].ranks
    if ndim is None:
        axes = [x for x in _several(fixed.get("axis")) if isinstance(x, int)]
        least = max((x + 1 if x >= 0 else -x for x in axes), default=0)
        order = _several(fixed.get("axes")) if isinstance(fixed.get("axes"), tuple | list) else ()
        return (len(order),) if order else tuple(n for n in known if n >= least) or (least,)
    most = 8 if set(known) >= {1, 2, 3} else max(known)
    ranks = tuple(whole_between(name, "ndim", n, min(known), most) for n in _several(ndim))
    if not ranks:
        raise ValueError(f"{name}: ndim is empty, expected some of {known}")
    return ranks


def calls(
    op: Callable[..., Any],
    *,
    dtypes: Any = None,
    max_side: int | None = None,
    min_side: int = 1,
    ndim: Any = None,
    contiguous: bool = False,
    broadcast: bool = True,
    special: bool = True,
    extreme: bool = False,
    keywords: Collection[str] | None = None,
    **fixed: Any,
) -> SearchStrategy[Call]:
    """A hypothesis strategy of valid `(args, kwargs)` for an operator.

    `args` are its required arguments, and `kwargs` the others. Lengths are often at or beside the
    edge of a vector or a tile.

    Parameters
    ----------
    op : an operator, such as `cpukernels.matmul`
    dtypes : a dtype, or several
        Each call has one of them. The default is float32 and float64.
    max_side, min_side : int
        The range of the axes' lengths, unless the operator needs more, as for a window or `k`. By
        default the longest have 70 to 300 elements. `min_side=0` includes empty arrays.
    ndim : int, or several
        The rank of the main array. The default is the operator's usual ones.
    contiguous : bool
        Only C order. Otherwise arrays may also be transposed, sliced or reversed. Floats have NaN
        between and around them, so a stray read shows.
    broadcast : bool
        Operands may broadcast, and attention may have grouped heads.
    special : bool
        Include NaN, infinities, zeros, ties, outliers, large means and negative indices. Otherwise
        floats are normally distributed.
    extreme : bool
        Include magnitudes from subnormal to the largest.
    keywords : names of optional arguments
        Draw only these. The default is all that change the result's values, except `dtype`.
    **fixed
        Options of the operator, such as `axis=1`: each a value, or a strategy.

    Examples
    --------
    >>> from hypothesis import given, settings
    >>> from cpukernels import testing
    >>> @settings(deadline=None, max_examples=10)
    ... @given(testing.calls(ck.max, dtypes="float32"))
    ... def test_max(call):
    ...     args, kwargs = call
    ...     testing.assert_close(np.max(*args, **kwargs), ck.max, *args, **kwargs)
    >>> test_max()
    """
    from cpukernels.testing.strategies import Draw, st

    name = operator_name(op)
    row, defaults = ROWS[name], defaults_of(name)
    keywords = defaults if keywords is None else keywords
    if unknown := {*fixed, *keywords} - defaults.keys():
        raise TypeError(f"{name} has no option {min(unknown)!r}; it has {', '.join(defaults)}")
    types = [as_dtype(name, x) for x in _several(row.dtypes if dtypes is None else dtypes)]
    if not types:
        raise ValueError(f"{name}: dtypes is empty, expected some such as {row.dtypes}")
    ranks, min_side = _ranks(name, ndim, fixed), whole_between(name, "min_side", min_side, 0)
    if max_side is not None:
        max_side = whole_between(name, "max_side", max_side, max(min_side, 1))
    plain = keywords.plain if isinstance(keywords, _Parameters) else ()
    limits = min_side, max_side, contiguous, broadcast, special, extreme, keywords, plain

    @st.composite
    def call(draw: DrawFn) -> Call:
        given = {
            key: draw(x) if isinstance(x, st.SearchStrategy) else x for key, x in fixed.items()
        }
        rank, dtype = draw(st.sampled_from(ranks)), draw(st.sampled_from(types))
        d = Draw(draw, defaults, rank, dtype, *limits, given)
        args = row.draw(d)
        positional = list(defaults)[: len(args)]
        return args, {key: x for key, x in (given | d.options).items() if key not in positional}

    return call()


class _Parameters(dict[str, inspect.Parameter]):
    """A function's parameters, by the names of the operator's that they stand for."""

    def __init__(self, function: Callable[..., Any], op: Any, fixed: Collection[str]) -> None:
        name = operator_name(op)
        ours, kind = inspect.signature(op).parameters, inspect.Parameter
        self.defaults = defaults_of(name)
        self.order = [x for x in self.defaults if ours[x].kind != kind.KEYWORD_ONLY]
        required = [x for x in self.order if self.defaults[x] is ABSENT]
        try:
            theirs = list(inspect.signature(function).parameters.values())
        except ValueError:  # a builtin
            theirs = [kind("args", kind.VAR_POSITIONAL)]
        self.open = any(each.kind == kind.VAR_KEYWORD for each in theirs)
        for i, each in enumerate(theirs):
            by_position = each.kind <= kind.POSITIONAL_OR_KEYWORD and i < len(self.order)
            if each.kind == kind.VAR_POSITIONAL:
                self.update({x: kind(x, kind.POSITIONAL_ONLY, default=None) for x in required[i:]})
            elif by_position and i < len(required) and each.name != "out":
                self[self.order[i]] = each.replace(kind=kind.POSITIONAL_ONLY)
            elif each.name in self.defaults:
                self[each.name] = each
            elif each.default is each.empty and each.kind != kind.VAR_KEYWORD:
                if not by_position or self.order[i] in self:
                    raise TypeError(f"check: {name} has nothing to pass as {each.name!r}")
                self[self.order[i]] = each
        if self.open:
            self.update(
                {
                    x: kind(x, kind.KEYWORD_ONLY, default=None)
                    for x in self.defaults
                    if x not in self
                }
            )
        for x, default in self.defaults.items():
            if default is ABSENT and x not in self and x not in fixed:
                raise TypeError(f"check: the function takes no {x!r}, which {name} needs")
        self.plain = [x for x, each in self.items() if each.default is not None]

    def run(self, function: Callable[..., Any], call: Call, expected: Any) -> Any:
        """The function's result. If it returns none, then what it left in `out` or in place."""
        given = dict(zip(self.order, call[0], strict=False)) | call[1]
        if "out" in self and self["out"].default is inspect.Parameter.empty:
            given["out"] = poisoned(expected[0].value.shape, expected[0].dtype)
        args, kwargs = [], {}
        for x, each in self.items():
            if x not in given and each.default is not each.empty:
                continue
            value = given.get(x, self.defaults[x])
            if each.kind == each.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[each.name] = value
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
        in_place = call[0][: len(expected)] if len(expected) > 1 else call[0][0]
        return given.get("out", in_place) if result is None else result


class Checked(NamedTuple):
    """What `check` tried."""

    calls: int
    dtypes: tuple[str, ...]
    ndim: tuple[int, ...]
    contiguous: bool
    keywords: tuple[str, ...]


def _outline(x: Any) -> str:
    if not isinstance(x, np.ndarray):
        return f"[{', '.join(map(_outline, x))}]" if isinstance(x, list) else repr(x)
    return f"{x.dtype}{list(x.shape)}" + f" with strides {x.strides}" * (not x.flags.c_contiguous)


def _describe(name: str, call: Call) -> str:
    parts = [*map(_outline, call[0]), *(f"{key}={_outline(x)}" for key, x in call[1].items())]
    return f"{name}({', '.join(parts)})"


def check(
    function: Callable[..., Any],
    like: Callable[..., Any],
    *,
    examples: int = 200,
    dtypes: Any = None,
    ndim: Any = None,
    contiguous: bool | None = None,
    **limits: Any,
) -> Checked:
    """Test a function on many `calls` of an operator, with `assert_close`.

    The function gets the operator's required arguments in order, and the optional ones that it has
    parameters for. None is passed only where that is its default, and so is a tuple. If it requires
    `out`, it gets one full of NaN. If it returns None, its result is `out`, or else its first
    argument. Operands broadcast only with `broadcast=True`, or if it takes `**kwargs`.

    Parameters
    ----------
    function : callable
        Plain Python, `@njit`, or anything else that takes NumPy's arrays.
    like : an operator, such as `cpukernels.matmul`
    examples : int
        How many calls to try. They are the same in each run.
    dtypes, ndim, contiguous
        As for `calls`. What is left out is found by trying a small call: the first of float32 and
        float64, and the first of the operator's usual ranks, for which the function does not raise;
        every such rank if it has an `axis` or `**kwargs`; any strides, unless it raises for those.
    **limits
        The other keywords of `calls`. A fixed option, such as `axis=1`, says what the function
        computes even if it has no such parameter.

    Returns
    -------
    A named tuple that says what was tried.

    Raises
    ------
    AssertionError
        For the smallest failing call that hypothesis finds. An exception of the function's own
        passes through. Either has the call's `(args, kwargs)` as its attribute `call`.

    Examples
    --------
    >>> from cpukernels import testing
    >>> testing.check(lambda a, b: a @ b, like=ck.matmul, examples=20)
    Checked(calls=20, dtypes=('float32',), ndim=(2,), contiguous=False, keywords=())
    """
    __tracebackhide__ = True
    name = operator_name(like)
    if not callable(function):
        raise TypeError(f"check: function must be callable, got {type(function).__name__}")
    examples = whole_between("check", "examples", examples, 1)
    parameters = _Parameters(function, like, limits)
    limits.setdefault("keywords", parameters)
    limits.setdefault("broadcast", parameters.open)
    calls(like, dtypes=dtypes, ndim=ndim, **limits)  # raises for bad limits, or without hypothesis
    import hypothesis

    settings = hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,  # a call may compile
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def runs(rank: int, dtype: Any, *, arrange: Any = np.asarray) -> bool:
        """Whether the function takes the simplest call that has no axis of length 1."""
        small: Any = limits | {"min_side": 3, "max_side": 3, "special": False, "broadcast": False}
        simplest = calls(like, dtypes=dtype, ndim=rank, contiguous=True, **small)
        args, kwargs = hypothesis.find(simplest, lambda _: True, settings=settings)
        args = tuple(arrange(x) if isinstance(x, np.ndarray) else x for x in args)
        expected = expected_of(like, *args, **kwargs)
        try:
            parameters.run(function, (args, kwargs), expected)
        except Exception:
            return False
        return True

    ranks, types = (
        _ranks(name, ndim, limits),
        _several(ROWS[name].dtypes if dtypes is None else dtypes),
    )
    # If nothing runs, the test below shows the function's error for the most usual call.
    taken = next((x for x in itertools.product(ranks, types) if runs(*x)), (ranks[0], types[0]))
    if ndim is None:
        general = parameters.open or "axis" in parameters
        ranks = tuple(n for n in ranks if n == taken[0] or (general and runs(n, taken[1])))
    types = (taken[1],) if dtypes is None else types
    contiguous = not runs(*taken, arrange=strided) if contiguous is None else contiguous
    tried: list[tuple[str, ...]] = []

    @settings
    @hypothesis.given(calls(like, dtypes=types, ndim=ranks, contiguous=contiguous, **limits))
    def agrees(call: Call) -> None:
        __tracebackhide__ = True
        tried.append(tuple(call[1]))
        expected = expected_of(like, *call[0], **call[1])
        # The function may change its arguments, and a reference may be a view of one.
        expected = tuple(each._replace(value=each.value.copy()) for each in expected)
        try:
            assert_expected(parameters.run(function, call, expected), expected, name)
        except Exception as error:
            error.add_note(f"The call was {_describe(name, call)}.")
            error.add_note("To narrow the calls, pass dtypes, ndim, contiguous or special=False.")
            vars(error)["call"] = call
            raise

    agrees()
    names = tuple(as_dtype(name, x).name for x in types)
    return Checked(len(tried), names, ranks, contiguous, tuple(sorted({*itertools.chain(*tried)})))
