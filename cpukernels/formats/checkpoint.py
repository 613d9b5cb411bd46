"""`load_weights`, and the `Weights` that it gives."""

import copy
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cpukernels.dispatch.family import public
from cpukernels.formats.files import Contents, Tensor, fault
from cpukernels.formats.hub import with_config, with_layers
from cpukernels.formats.pickles import checked_state, versioned
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.shards import only_checkpoint, read_checkpoint


def _held(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Quantized):
        tensor.flags.writeable = False
    return tensor


class Weights(Mapping[str, Tensor]):
    """Tensors by name, each made when it is asked for. `load_weights` makes one.

    A copy shares the mapped files. A pickle holds their path and digests, and refuses to load once
    they differ; if they have been replaced or deleted already, it holds the tensors.

    Attributes
    ----------
    metadata : dict
        What else the files hold.
    """

    __module__ = "cpukernels"  # pickles outlive any move of this file

    def __init__(self) -> None:
        raise TypeError("Weights: make one with load_weights")

    def _fill(self, path: Path, contents: Contents) -> "Weights":
        self._path, self._tensors, self.metadata, self._files = path, *contents[:3]
        return self

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise KeyError(f"{self._path} has no tensor {name!r}")
        return self._tensors[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {self._path}>"

    def __copy__(self) -> "Weights":
        return _weights(self._path, Contents(self._tensors, self.metadata, self._files))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weights":
        metadata = copy.deepcopy(self.metadata, memo)
        return _weights(self._path, Contents(self._tensors, metadata, self._files))

    def __getstate__(self) -> dict[str, Any]:
        state = versioned(path=str(self._path), metadata=self.metadata)
        stamps = [tuple(file.stamp() or ()) for file in self._files]
        if not (stamps and all(stamps)):
            return state | {"tensors": dict(self)}
        return state | {"stamps": stamps, "digests": [file.digest for file in self._files]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = checked_state("Weights", state)
        path = Path(state["path"])
        if "tensors" in state:
            tensors: dict[str, Any] = {k: partial(_held, x) for k, x in state["tensors"].items()}
            self._fill(path, Contents(tensors, state["metadata"], []))
            return
        contents = read_checkpoint(path)
        if [file.stamp() for file in contents.files] == state["stamps"]:
            for file, digest in zip(contents.files, state["digests"], strict=True):
                file.digest = digest
        elif [file.digest for file in contents.files] != state["digests"]:
            raise fault(path, "it has changed since its weights were pickled")
        self._fill(path, with_layers(path, contents._replace(metadata=state["metadata"])))


def _weights(path: Path, contents: Contents) -> Weights:
    return object.__new__(Weights)._fill(path, contents)


@public
def load_weights(path: str | os.PathLike[str]) -> Weights:
    """Open a safetensors or GGUF checkpoint. Only its headers are read until a tensor is used.

    Parameters
    ----------
    path : path
        A .safetensors or .gguf file, the .index.json of a sharded checkpoint, or a folder that
        holds one checkpoint. A shard, such as "model-00001-of-00002.gguf", stands for them all.

    Returns
    -------
    Weights
        A mapping of str to ndarray or Quantized. They are read-only views of the mapped files,
        which must not be changed in place meanwhile. The parts of a layer in block-wise fp8, GPTQ
        or AWQ become one `Quantized`, under the name "weight".

    Raises
    ------
    FileNotFoundError
        If a file or a shard is missing.
    ValueError
        If a file is damaged or of another format, shards do not belong together, or a folder holds
        several checkpoints; and when a tensor of an unsupported type is asked for.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ck.save_weights(f"{folder}/model.safetensors", {"bias": np.arange(3)})
    ...     ck.load_weights(folder)["bias"].tolist()
    [0, 1, 2]
    """
    file = Path(path).expanduser().absolute()
    if file.is_dir():
        file = only_checkpoint(file)
    return _weights(file, with_layers(file, with_config(file, read_checkpoint(file))))
