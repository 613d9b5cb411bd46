"""Write docs/reference.md from the public functions: `python tools/write_reference.py`."""

import inspect
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import cpukernels as ck

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
_HEAD = """# Reference

Every public function of `import cpukernels as ck`. `help(ck.matmul)` adds the types, the shapes,
the numerics and an example. An operator's `out` is where to put the result, and its `algo` one of
`ck.algorithms(op)`. [`cpukernels.numpy`](numpy.md) has NumPy's signatures.

`python tools/write_reference.py` writes this page.
"""
_TITLES = {  # by the folder that defines a function; any other folder is its own title
    "matmul": "Matrix products",
    "contract": "Contractions",
    "conv": "Convolution",
    "attention": "Attention",
    "moe": "Mixture of experts",
    "norm": "Norms and softmax",
    "pool": "Pooling",
    "resize": "Interpolation",
    "image": "Images",
    "elementwise": "Elementwise",
    "reduce": "Reductions",
    "sort": "Sorting, ranks and sampling",
    "index": "Indexing",
    "move": "Moving data",
    "quantize": "Low precision",
    "gradients": "Gradients",
    "formats": "Checkpoints",
    **dict.fromkeys(("dispatch", "runtime", "tuning"), "Steering"),
}


def _title(function: Any) -> str:
    if inspect.isclass(function):
        return "Classes"
    path = inspect.unwrap(function).__globals__["__name__"].split(".")
    folder = path[2] if path[1] == "ops" else path[1]
    return _TITLES.get(folder, folder.capitalize())


def _row(name: str, function: Any) -> str:
    summary = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
    if not inspect.isclass(function):
        found = inspect.signature(function).parameters.values()
        bare = str(inspect.Signature([each.replace(annotation=each.empty) for each in found]))
        name += re.sub(r"<class 'numpy\.(\w+)'>", r"np.\1", bare).replace("=<required>", "")
        name = name.replace("*, x, ", "*, ")  # a second name for the array
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{name}`", summary)) + " |"


def page() -> str:
    """The page's text."""
    sections = defaultdict[str, list[str]](list, {title: [] for title in _TITLES.values()})
    for name in sorted(ck.__all__):
        if callable(function := getattr(ck, name)):
            sections[_title(function)].append(_row(name, function))
    table = "\n## {}\n\n| Name | What it is |\n|---|---|\n{}\n"
    return _HEAD + "".join(table.format(title, "\n".join(x)) for title, x in sections.items() if x)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
