"""All that `cpukernels bench` learns about one case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.bench.measure.case import (
    OURS,
    Case,
    Composite,
    Measurement,
    dtype_of,
    everyone_on,
    measure,
    operator_of,
)
from cpukernels.bench.measure.challengers import challenger
from cpukernels.bench.measure.limits import fma_probe, read_probe
from cpukernels.bench.measure.phases import Phases, first_calls
from cpukernels.bench.measure.stress import Crowd, Soak, crowd, soak
from cpukernels.dispatch.algorithm import Plan
from cpukernels.tuning.calls import Call
from cpukernels.tuning.timing import Timing
from cpukernels.tuning.tune import legal_costs
from cpukernels.tuning.user_kernels import UserKernel


class Options(NamedTuple):
    """How to measure."""

    rounds: int = 5
    cold: bool = False
    ladder: bool = False
    soak: float = 0.0  # seconds
    concurrent: int = 0  # callers


class Operand(NamedTuple):
    """An array that a call takes."""

    shape: tuple[int, ...]
    dtype: str
    order: str  # "C", "transposed", "strided", "packed", or a sparse or quantised format

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + f" {self.order}" * (self.order != "C")


class Roofline(NamedTuple):
    """The limits race with the case. The bandwidth is that of reading as many bytes as it has."""

    intensity: float  # flops a byte
    gflops: float
    gbytes: float
    share: float  # the least time that the limits allow, over ours
    bound: str  # "compute" or "memory"


@dataclass(frozen=True)
class Study:
    """A measurement, and what explains it."""

    measurement: Measurement
    op: str
    operands: list[Operand]
    dtype: str
    plan: Plan | None
    flops: int
    bytes: int
    phases: Phases
    soak: Soak | None = None
    crowd: Crowd | None = None

    @property
    def case(self) -> Case:
        return self.measurement.case

    @property
    def ours(self) -> Timing:
        return self.measurement.timings[OURS]

    @property
    def roofline(self) -> Roofline | None:
        if not self.bytes:
            return None
        probes = self.measurement.probes
        fma, memory = probes["fma"], probes["read"]
        shares = {
            "memory": self.bytes * memory.over(self.ours),
            "compute": self.flops * fma.over(self.ours),
        }
        bound = max(shares, key=shares.__getitem__)
        rates = (1e-9 / each.seconds for each in (fma, memory))
        return Roofline(self.flops / self.bytes, next(rates), next(rates), shares[bound], bound)


def operand_of(x: Any) -> Operand | None:
    """Describe an argument, if it is an array or a list of them."""
    if isinstance(x, list) and x and (first := operand_of(x[0])):
        return first._replace(shape=(len(x), *first.shape))
    if isinstance(x, np.ndarray):
        dense = x.transpose(np.argsort(x.strides)[::-1]).flags.c_contiguous
        order = "C" if x.flags.c_contiguous else "transposed" if dense else "strided"
    elif hasattr(x, "shape"):
        order = getattr(x, "format", "packed")
    else:
        return None
    return Operand(tuple(x.shape), str(getattr(x, "dtype", "float32")), order)


def _main_call(ours: Any) -> Call | None:
    main = ours.main if isinstance(ours, Composite) else ours
    if isinstance(main, partial) and hasattr(main.func, "_family"):
        return Call(main.func, main.args, main.keywords)
    return None


def _rungs(ours: Callable[..., Any], plan: Plan) -> dict[str, Callable[[], Any]]:
    """Each legal algorithm, compiled, from the one that should be slowest."""
    costs = legal_costs(plan)
    names = sorted(costs, key=lambda name: (name != "naive", -costs[name]))
    rungs: dict[str, Callable[[], Any]] = {name: partial(ours, algo=name) for name in names}
    for rung in rungs.values():
        rung()
    return rungs


def study(
    case: Case,
    threads: int,
    options: Options,
    report: Callable[[float], None] = lambda _: None,
    kernels: Sequence[UserKernel] = (),
) -> Study:
    """`report` is told what share of a soak has passed. `kernels` are checked, and race too."""
    contenders = case.prepare(threads)
    ours, call = contenders[OURS], _main_call(contenders[OURS])
    operands = [each for each in map(operand_of, call.args if call else ()) if each]
    dtype = operands[0].dtype if operands and operands[0].dtype != "bool" else dtype_of(case)
    with everyone_on(threads):
        phases, plan = first_calls(ours), call.plan() if call else None
        extras: dict[str, Any] = {"kernels": {x.name: challenger(x, call) for x in kernels}}
        extras["rungs"] = _rungs(ours, plan) if options.ladder and plan else {}
        flops = case.flops or (plan.flops if plan else 0)
        nbytes = case.bytes or (plan.bytes if plan else 0)
        probes = {
            "fma": fma_probe("float64" if dtype == "float64" else "float32", threads),
            "read": read_probe(nbytes, threads, once=options.cold),
        }
        rounds, cold = options.rounds, options.cold
        result = measure(case, contenders, threads, rounds, cold=cold, probes=probes, **extras)
        del probes
        return Study(
            result,
            plan.op if plan else operator_of(case),
            operands,
            dtype,
            plan,
            flops,
            nbytes,
            phases(result.timings[OURS].seconds),
            soak(ours, options.soak, report) if options.soak else None,
            crowd(contenders, result, options.concurrent, rounds) if options.concurrent else None,
        )
