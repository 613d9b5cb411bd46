"""`explain`: what a call of a model runs where."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from cpukernels.torch.compiling import LOG, backend


@dataclass(frozen=True)
class Explanation:
    """What one call ran. Views cost nothing, and are left out.

    Attributes
    ----------
    graphs : int
        How many ran. Between two of them, Python that Dynamo cannot trace runs in PyTorch.
    ours : Counter
        How often each of our steps ran, by a name such as "conv2d + bias + relu".
    left : Counter
        The same for each pair of an ATen operator that stays in PyTorch, and the reason.
    once : Counter
        What freezing has computed or packed beforehand.
    """

    graphs: int
    ours: Counter[str]
    left: Counter[tuple[str, str]]
    once: Counter[str]

    def __repr__(self) -> str:
        left = Counter({f"{op}: {reason}": count for (op, reason), count in self.left.items()})
        lines = [f"{self.graphs} graph{'s' * (self.graphs != 1)}"]
        for title, counts in (("cpukernels", self.ours), ("PyTorch", left), ("once", self.once)):
            lines += [title] * bool(counts) + [f"{n:6}  {x}" for x, n in counts.most_common()]
        return "\n".join(lines)


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Call a model or function through the backend, and tell what was fused and what was not.

    To explain other options than the defaults, pass a model that was compiled with them.
    """
    is_compiled = getattr(model, "_compiled_call_impl", None) or any(
        hasattr(x, "_torchdynamo_orig_callable") for x in (model, getattr(model, "forward", None))
    )
    log: list[Any] = []
    token = LOG.set(log)
    try:
        (model if is_compiled else torch.compile(model, backend=backend))(*args, **kwargs)
    finally:
        LOG.reset(token)
    notes = [note for each in log for note in each]
    ours, left, once = (
        Counter(what for place, what in notes if place == each) for each in ("ours", "left", "once")
    )
    return Explanation(len(log), ours, left, once)
