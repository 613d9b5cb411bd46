"""Finding the files of a checkpoint, and checking that they belong together."""

import json
import re
from pathlib import Path
from typing import Any

from cpukernels.formats.files import LARGEST_HEADER, Contents, MappedFile, fault
from cpukernels.formats.foreign import foreign_kind
from cpukernels.formats.gguf_file import read_gguf
from cpukernels.formats.safetensors_file import is_safetensors, read_safetensors
from cpukernels.formats.saved import with_quantized

# "model-00001-of-00002 (copy).gguf" or "model-1-of-2.gguf": before, number, after, and its count.
_SHARD = re.compile(r"(.*[-_])(\d+)(-of-(\d{5,}|\d+(?=\.\w+$)).*)")
_INDEX = re.compile(r".*\.safetensors\.index(\.\w+)?\.json", re.IGNORECASE)
_OURS = (".safetensors", ".gguf")
_FOREIGN = (".bin", ".ckpt", ".h5", ".keras", ".npy", ".npz", ".onnx", ".pt", ".pth", ".tflite")


def _refuse_foreign(file: MappedFile) -> None:
    if kind := foreign_kind(file.path, file.bytes[:512]):
        raise fault(file.path, f"it is {kind}")


def _read_file(path: Path) -> Contents:
    """Read a file by what it holds, whatever its name."""
    file = MappedFile(path)
    if file.bytes[:4] == b"GGUF":
        return read_gguf(file)
    if is_safetensors(file.bytes[:512]):
        return with_quantized(path, read_safetensors(file))
    _refuse_foreign(file)
    raise fault(path, "it does not begin as a safetensors or GGUF file does")


def _parse_index(file: MappedFile) -> tuple[dict[str, str], dict[str, Any]]:
    """The file of each tensor, and the metadata."""
    _refuse_foreign(file)
    if len(file.bytes) > LARGEST_HEADER:
        raise fault(file.path, "it is longer than an index may be, 100 MiB")
    try:
        index = json.loads(file.bytes[:])
    except (ValueError, RecursionError) as error:
        raise fault(file.path, f"it is not valid JSON: {error}") from None
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not (homes and isinstance(homes, dict) and all(isinstance(x, str) for x in homes.values())):
        expected = "a 'weight_map' from each tensor's name to its file's"
        raise fault(file.path, f"an index needs {expected}")
    return homes, index["metadata"] if isinstance(index.get("metadata"), dict) else {}


def _shard(path: Path, name: str) -> Contents:
    if Path(name).anchor or ".." in Path(name).parts:
        raise fault(path, f"its shard {name!r} lies outside its folder")
    if not (path.parent / name).is_file():
        raise FileNotFoundError(f"load_weights: {path}: its shard {name!r} is missing")
    return _read_file(path.parent / name)


def _joined(path: Path, shards: dict[str, Contents], listed: dict[str, str]) -> Contents:
    """All the shards' tensors. Only an index may choose between two of one name."""
    homes = dict(listed)
    for file, shard in shards.items():
        for name in shard.tensors:
            if homes.setdefault(name, file) != file and name not in listed:
                raise fault(path, f"tensor {name!r} is in both {homes[name]!r} and {file!r}")
    for name, file in listed.items():
        if name not in shards[file].tensors:
            raise fault(path, f"it puts tensor {name!r} in {file!r}, which lacks it")
    tensors = {name: shards[file].tensors[name] for name, file in homes.items()}
    metadata = {key: x for shard in reversed(shards.values()) for key, x in shard.metadata.items()}
    files = [file for shard in shards.values() for file in shard.files]
    return Contents(tensors, metadata, files, all(shard.is_ours for shard in shards.values()))


def _read_index(path: Path) -> Contents:
    homes, metadata = _parse_index(index := MappedFile(path))
    shards = {file: _shard(path, file) for file in dict.fromkeys(homes.values())}
    whole = _joined(path, shards, homes)
    return whole._replace(metadata=whole.metadata | metadata, files=[index, *whole.files])


def _listing(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if not each.name.startswith("."))


def _indexes(folder: Path) -> dict[Path, set[Path]]:
    """Each index in a folder, with its shards."""
    indexes = (each for each in _listing(folder) if _INDEX.fullmatch(each.name))
    return {x: {folder / name for name in _parse_index(MappedFile(x))[0].values()} for x in indexes}


def _series(path: Path) -> tuple[str, ...]:
    """What the names of one checkpoint's shards share."""
    shard = _SHARD.fullmatch(path.name)
    return shard.group(1, 3) if shard else (path.name,)


def _only(folder: Path, found: list[Path]) -> Path:
    if len(found) > 1:
        names = ", ".join(each.name for each in found)
        raise fault(folder, f"it holds several checkpoints; name one of its files: {names}")
    return found[0]


def _split_keys(contents: Contents) -> dict[str, int]:
    """What a GGUF file says of its place among shards. "split.no" counts from 0."""
    keys = ("split.no", "split.count", "split.tensors.count")
    # Merging leaves the first shard's keys, with a count of 0.
    if contents.files[0].bytes[:4] != b"GGUF" or contents.metadata.get("split.count") == 0:
        return {}
    return {key: x for key in keys if type(x := contents.metadata.get(key)) is int}


def _check_split(folder: Path, shards: dict[str, Contents]) -> None:
    """Raise unless GGUF shards' headers agree with their names and with each other."""
    said = {name: _split_keys(shard) for name, shard in shards.items()}
    tensors = sum(len(shard.tensors) for shard in shards.values())
    for number, (name, keys) in enumerate(said.items()):
        if not keys and any(said.values()):
            raise fault(folder / name, "it is named as a shard, but its header is a whole model's")
        for key, x in {"split.no": number, "split.count": len(shards)}.items():
            if keys.get(key, x) != x:
                raise fault(folder / name, f"its {key} is {keys[key]}, but its name needs {x}")
    for name, keys in said.items():
        if (expected := keys.get("split.tensors.count", tensors)) != tensors:
            found = f"but the shards hold {tensors}"
            raise fault(folder / name, f"it is of a model with {expected} tensors, {found}")


def _read_series(path: Path, named: re.Match[str]) -> Contents:
    """The shards of which this is one, going by their names, as there is no index."""
    count, names = int(named[4]), dict[int, str]()
    for each in {path, *_listing(path.parent)}:
        if _series(each) != _series(path):
            continue
        number = int(_SHARD.sub(r"\2", each.name))
        if number > count or names.setdefault(number, each.name) != each.name:
            raise fault(each, f"it is one shard too many for a checkpoint of {count}")
    missing = next((number for number in range(1, count + 1) if number not in names), None)
    if missing:
        name = f"{named[1]}{missing:0{len(named[2])}}{named[3]}"
        raise FileNotFoundError(f"load_weights: {path}: its shard {name!r} is missing")
    shards = {names[number]: _shard(path, names[number]) for number in sorted(names)}
    _check_split(path.parent, shards)
    return _joined(path, shards, {})


def read_checkpoint(path: Path) -> Contents:
    """The whole checkpoint of which this file is the index, a shard or all."""
    if path.suffix.lower() == ".json":
        return _read_index(path)
    contents = _read_file(path)
    if named := _SHARD.fullmatch(path.name):
        indexes = {} if path.suffix.lower() == ".gguf" else _indexes(path.parent)
        own = [index for index, shards in indexes.items() if path in shards]
        return _read_index(_only(path.parent, own)) if own else _read_series(path, named)
    keys = _split_keys(contents)
    if (count := keys.get("split.count", 0)) > 1:
        number = keys.get("split.no", 0) + 1
        name = f"NAME-{number:05}-of-{count:05}.gguf"
        raise fault(path, f"it is shard {number} of {count}; put it beside the others as {name}")
    return contents


def only_checkpoint(folder: Path) -> Path:
    """A file of the one checkpoint that a folder holds."""
    indexes, files = _indexes(folder), _listing(folder)
    listed = {shard for shards in indexes.values() for shard in shards}
    others = (x for x in reversed(files) if x.suffix.lower() in _OURS and x not in listed)
    if found := sorted([*indexes, *{_series(each): each for each in others}.values()]):
        return _only(folder, found)
    foreign = ", ".join(each.name for each in files if each.suffix.lower() in _FOREIGN)
    instead = f", only {foreign}" if foreign else ""
    raise FileNotFoundError(f"load_weights: {folder} holds no .safetensors or .gguf file{instead}")
