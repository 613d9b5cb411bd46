"""Gathers, scatters and segment reductions, on float32 with random int64 indices."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Composite, Contenders, peer
from cpukernels.bench.measure.onnx_peer import onnx_contender
from cpukernels.ops.index.api import compress, scatter, segment_reduce, take, take_along_axis
from cpukernels.runtime.arrays import Array
from cpukernels.tuning.calls import random_array


def random_indices(shape: Any, length: int) -> Array:
    """Uniform over an axis."""
    return np.random.default_rng(1).integers(0, length, shape)


def _name(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _take_case(count: int, shape: tuple[int, int]) -> Case:
    def prepare(threads: int) -> Contenders:
        x, indices = random_array(shape, "f4"), random_indices(count, shape[0])
        contenders: dict[str, Any] = {OURS: partial(take, x, indices, 0)}
        contenders["numpy"] = partial(x.take, indices, 0)
        if torch := peer("torch"):
            contenders["torch"] = partial(
                torch.from_numpy(x).index_select, 0, torch.tensor(indices)
            )
        node = "Gather", "xi", "y", {"axis": 0}
        return contenders | onnx_contender([node], {"x": x, "i": indices}, threads)

    nbytes = 8 * count * (shape[1] + 1)
    return Case("take rows", f"{count} of {_name(shape)}", prepare, 0, nbytes, 0, "copy")


def _along_case(shape: tuple[int, int], index_shape: tuple[int, int], axis: int) -> Case:
    def prepare(threads: int) -> Contenders:
        x, indices = random_array(shape, "f4"), random_indices(index_shape, shape[axis])
        contenders: dict[str, Any] = {OURS: partial(take_along_axis, x, indices, axis)}
        contenders["numpy"] = partial(np.take_along_axis, x, indices, axis)
        if torch := peer("torch"):
            contenders["torch"] = partial(torch.from_numpy(x).gather, axis, torch.tensor(indices))
        node = "GatherElements", "xi", "y", {"axis": axis}
        return contenders | onnx_contender([node], {"x": x, "i": indices}, threads)

    name = f"{_name(index_shape)} of {_name(shape)}, axis {axis}"
    return Case("take_along_axis", name, prepare, 0, 16 * index_shape[0] * index_shape[1], 0)


def _compress_case(shape: tuple[int, ...], density: float) -> Case:
    def prepare(threads: int) -> Contenders:
        x, mask = random_array(shape, "f4"), np.random.default_rng(1).random(shape[0]) < density
        contenders: dict[str, Any] = {OURS: partial(compress, mask, x, 0)}
        contenders |= {"numpy": partial(x.compress, mask, 0), "numpy[]": lambda: x[mask]}
        if torch := peer("torch"):
            contenders["torch"] = partial(torch.from_numpy(x).__getitem__, torch.tensor(mask))
        node = "Compress", "xm", "y", {"axis": 0}
        return contenders | onnx_contender([node], {"x": x, "m": mask}, threads)

    return Case("compress", f"{density:.0%} of {_name(shape)}", prepare, tolerance=0)


def _sum_case(op: Any, rows: int, against: str, *, ordered: bool = False) -> Case:
    """100,000 rows of 64 into `rows` rows. Each peer has a speed target of its own."""
    count, width = 100_000, 64

    def prepare(_threads: int) -> Contenders:
        values, ids = random_array((count, width), "f4"), random_indices(count, rows)
        ids = np.sort(ids) if ordered else ids

        def adding(add: Any, zeros: Any, *arrays: Any) -> Callable[..., Any]:
            """A segment sum makes its result. A scatter is timed in place, and shows its first."""
            kept, first = zeros((rows, width)), list[Array]()

            def run(**keywords: Any) -> Any:
                target = kept if op is scatter else zeros((rows, width))
                add(target, *arrays, **keywords)
                if target is kept and not first:
                    first.append(np.asarray(kept).copy())
                return first[0] if first else target

            return run

        zeros = partial(np.zeros, dtype=np.float32)
        add = partial(scatter, reduce="sum")
        main = partial(add, zeros((rows, width)), ids, values)
        ours = Composite(adding(add, zeros, ids, values), main)
        contenders = {OURS: ours if op is scatter else partial(segment_reduce, values, ids, rows)}
        if against == "index_add_" and (torch := peer("torch")):
            tensors = torch.from_numpy(ids), torch.from_numpy(values)
            return contenders | {"torch": adding(torch.Tensor.index_add_, torch.zeros, 0, *tensors)}
        return contenders | {"numpy": adding(np.add.at, zeros, ids, values)}

    name = f"{op.__name__} into {rows}" + ", sorted" * ordered
    nbytes = 4 * width * (count + rows) + 8 * count
    return Case(
        f"sums of rows against {against}", name, prepare, count * width, nbytes, limit="read"
    )


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    yield _take_case(100_000, (100_000, 64))
    yield _take_case(100_000, (1000, 64))
    yield _take_case(100_000, (100_000, 8))
    yield _take_case(1024, (50257, 768))
    yield _take_case(8192, (50257, 768))
    yield _along_case((1000, 1000), (1000, 1000), 1)
    yield _along_case((1000, 1000), (1000, 1000), 0)
    yield _along_case((100_000, 16), (100_000, 16), 1)
    yield _along_case((32, 50257), (32, 50), 1)
    yield from (_compress_case((1_000_000,), density) for density in (0.01, 0.5, 0.99))
    yield _compress_case((100_000, 64), 0.5)
    for against in ("index_add_", "np.add.at"):
        for op in (scatter, segment_reduce):
            yield from (_sum_case(op, rows, against) for rows in (1000, 10_000, 100_000))
        yield _sum_case(segment_reduce, 1000, against, ordered=True)
