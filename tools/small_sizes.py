"""A pytest plugin that shrinks a GPU test suite to sizes that the simulator runs in seconds.

    PYTHONPATH=tools pytest --simt -p small_sizes path/to/Liger-Kernel/test/transformers

The largest of a case's sizes is halved until their product is at most 2**16 or none is above 128. A
multiple of 8 stays one, since kernels ask for aligned rows. Of each test function, up to `--cases`
cases are kept, evenly spaced. A case that still makes a tensor of more than 2**22 elements is
skipped. The plugin works on a real GPU too.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pytest

_MOST_PRODUCT, _MOST_ELEMENTS = 2**16, 2**22
_NO_SIZE = re.compile("index|seed|token_id|offset|mode|chunk|window")


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--cases", type=int, default=8, help="the most cases of one test function")


def _shrink(params: dict[str, Any]) -> None:
    def is_size(value: Any) -> bool:
        return type(value) is int and value > 0

    sizes = {
        name: list(value) if isinstance(value, tuple) else [value]
        for name, value in params.items()
        if all(map(is_size, value if isinstance(value, tuple) and value else [value]))
        and not _NO_SIZE.search(name)
    }
    while math.prod(map(math.prod, sizes.values())) > _MOST_PRODUCT:
        largest = max(sizes.values(), key=max)
        if (size := max(largest)) <= 128:
            break
        largest[largest.index(size)] = size // 2 if size % 8 else size // 16 * 8
    params |= {k: tuple(x) if isinstance(params[k], tuple) else x[0] for k, x in sizes.items()}


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    functions = defaultdict(list)
    for item in items:
        functions[item.nodeid.partition("[")[0]].append(item)
    items.clear()
    for cases in functions.values():
        count = min(len(cases), config.option.cases)
        # The second term staggers the choice, so that it does not keep to one of the last option.
        places = sorted({(k * len(cases) // count + k % 2) % len(cases) for k in range(count)})
        items += cases if count == len(cases) else (cases[k] for k in places)
    for item in items:
        _shrink(getattr(getattr(item, "callspec", None), "params", {}))


@pytest.fixture(autouse=True)
def _only_small_tensors() -> Iterator[None]:
    import torch

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.numel() > _MOST_ELEMENTS:
                pytest.skip("too large")
            return result

    with Watch():
        yield
