"""`cpukernels explain`: the plan, why it won, its blocks in the caches, and its inner loop."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

from cpukernels.bench.report.tables import counted
from cpukernels.cli._common import add_command, print_json, progress
from cpukernels.cli._options import add_call, call_of
from cpukernels.dispatch.algorithm import Plan
from cpukernels.dispatch.settings import config
from cpukernels.simd import TARGET
from cpukernels.tuning.assembly import Loop, loops_of
from cpukernels.tuning.blocks import Block, blocks_of, cache_sizes, caches_in_words, in_units
from cpukernels.tuning.sweep import layout_file
from cpukernels.tuning.tune import legal_costs
from cpukernels.tuning.user_kernels import compiled_loops, load_kernel


def register(commands: Any) -> None:
    examples = (
        "matmul --shape 1024x1024x1024 --asm",
        "conv2d --shape 1x64x56x56x64x3 --packed",
        "attention --shape 1x32x8x1x4096x128 --set causal=true",
        "mine.py:my_matmul --asm",
        'mine.py:my_gemv --signature "float32[:, ::1], float32[::1]"',
    )
    summary = "Show a call's plan, its blocks in the caches, and its compiled inner loop."
    parser = add_command(commands, "explain", run, summary, examples)
    add_call(parser, shape_required=False, op_help="an operator, or FILE:FUNCTION of an @njit one")
    parser.set_defaults(dtype=None)  # a function may have types of its own
    parser.add_argument("--signature", metavar="TYPES", help="an @njit function's argument types")
    parser.add_argument("--layout", help="a layout file, or the name of a shipped one")
    parser.add_argument("--asm", action="store_true", help="print the inner loop")


def run(args: argparse.Namespace) -> None:
    is_function = ":" in args.op or args.op.endswith(".py")
    foreign = ("algo", "layout", "packed") if is_function else ("signature",)
    for name in (each for each in foreign if getattr(args, each)):
        raise ValueError(f"--{name} is for {'an operator' if is_function else 'FILE:FUNCTION'}")
    (_explain_function if is_function else _explain_operator)(args)


def _explain_function(args: argparse.Namespace) -> None:
    kernel = load_kernel(args.op)
    types, loops = compiled_loops(kernel, args.signature, args.dtype, dict(args.set))
    if args.json:
        print_json("explain", function=args.op, signature=types, loops=_records(loops, args.asm))
        return
    lines = _listing(loops, args.asm) if loops else ["", "Its compiled code has no loop."]
    print(f"{args.op}, compiled for ({types})", *lines, sep="\n")


def _explain_operator(args: argparse.Namespace) -> None:
    if not args.shape:
        raise ValueError("an operator needs a shape, as in: explain matmul --shape 64x64x64")
    args.dtype = args.dtype or "float32"
    layout = args.layout and layout_file(args.layout)
    with config(threads=args.threads, layout=layout), progress() as report:
        call = call_of(args)
        plan = call.plan()
        report("reading the compiled code", 0.5)
        blocks, loops = blocks_of(call, plan), loops_of(lambda: call())
    if args.json:
        print_json(
            "explain",
            plan=dataclasses.asdict(plan),
            blocks=[each._asdict() | {"cache": each.cache} for each in blocks],
            loops=_records(loops, args.asm),
        )
        return
    lines = [*_plan_lines(plan, "algo" in call.kwargs), *_block_lines(blocks)]
    print(*lines, *_listing(loops, args.asm), sep="\n")


def _records(loops: list[Loop], asm: bool) -> list[dict[str, Any]]:
    return [x.summary() | ({"assembly": list(map(str, x.body))} if asm else {}) for x in loops]


def _listing(loops: list[Loop], asm: bool) -> Iterator[str]:
    for loop in loops:
        yield from _loop_lines(loop)
        yield from ["", *(f"    {each}" for each in loop.body)] if asm else []


def _plan_lines(plan: Plan, asked: bool) -> Iterator[str]:
    why = "as asked" if asked else "as tuned" if plan.tuned else "the cheapest"
    yield f"{plan.op}: {plan.algo} on {counted(plan.threads, 'thread')}"
    yield f"  layout     {', '.join(f'{key}={x}' for key, x in plan.layout.items()) or 'none'}"
    intensity = f"{plan.flops / max(plan.bytes, 1):.1f} flops a byte"
    yield f"  work       {plan.flops:,} flops over {in_units(plan.bytes)}: {intensity}"
    yield f"  workspace  {in_units(plan.workspace)}"
    yield "\nAlgorithms, by estimated cycles on one core"
    costs = legal_costs(plan)
    for name in costs:
        ratio = f"{costs[name] / max(costs[plan.algo], 1):.2f} times the cost"
        verdict = f"chosen: {why}" if name == plan.algo else ratio
        yield f"  {name:<12}{costs[name]:>16,.0f}  {verdict}"
    for name, reason in plan.candidates.items():
        if name not in costs:
            yield f"  {name:<12}{'illegal':>16}  {reason}"


def _block_lines(blocks: list[Block]) -> Iterator[str]:
    caches = cache_sizes()
    if blocks:
        yield f"\nBlocks ({caches_in_words()})"
    for each in blocks:
        size = caches.get(each.cache)
        place = f"{each.nbytes / size:.0%} of {each.cache}" if size else "in no cache"
        yield f"  {each.name:<30}{each.formula:<24}{in_units(each.nbytes):>9}  {place}"


def _loop_lines(loop: Loop) -> Iterator[str]:
    yield f"\nInner loop of {loop.function}: {len(loop.body)} instructions a trip"
    yield f"  vectors    {f'{8 * loop.vector_bytes} bits' if loop.vector_bytes else 'none'}"
    yield f"  registers  {loop.registers} of {TARGET.registers}"
    ratio = f": {loop.fmas / loop.loads:.2f} FMAs a load" if loop.loads and loop.fmas else ""
    yield f"  work       {loop.fmas} FMAs, {loop.loads} loads, {loop.stores} stores{ratio}"
    spilled = ", ".join(f"{kind}: {count}" for kind, count in loop.spills.items())
    total = sum(loop.spills.values())
    yield f"  spills     {f'{total} vectors live on the stack ({spilled})' if total else 'none'}"
    if loop.is_tile and "sums" in loop.spills:
        yield "             the register tile is too large: give it fewer rows or vectors"
    if loop.scalar_reloads:
        yield f"  reloads    {loop.scalar_reloads} of addresses, strides or counters"
