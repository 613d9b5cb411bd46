"""Naming a file that is neither safetensors nor GGUF, by how it begins. Nothing in it is run."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

_CONVERT = "; read it with its own library, and give its arrays to save_weights"
_PYTORCH = "a PyTorch checkpoint" + _CONVERT
_STARTS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    rb"\x93NUMPY": "a NumPy .npy file" + _CONVERT,
    rb"\x89HDF\r\n": "an HDF5 (.h5) file" + _CONVERT,
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46": _PYTORCH,  # without a zip archive
    rb"\x80[\x02-\x05][^\0]": "a Python pickle" + _CONVERT,
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model" + _CONVERT,
    rb"....TFL3": "a TensorFlow Lite model" + _CONVERT,
    rb"lmgg|fmgg|tjgg": "a GGML file, of the format before GGUF",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d": "a compressed file; unpack it",
    rb".{257}ustar": "a tar archive; unpack it",
    rb"(?i)\s*<(!doctype html|html)": "a web page, not the weights; download them again",
}
_MEMBERS = {
    "data.pkl": _PYTORCH,
    ".npy": "a NumPy .npz archive" + _CONVERT,
    ".weights.h5": "a Keras model" + _CONVERT,
}


def _zip_kind(path: Path) -> str:
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as f:
        for ending, kind in _MEMBERS.items():
            if any(name.endswith(ending) for name in f.namelist()):
                return kind
        return "a zip archive; unpack it"
    return "a damaged zip archive"


def foreign_kind(path: Path, start: bytes) -> str | None:
    """What a file is and what to do with it, if its first 512 bytes tell."""
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return _zip_kind(path)
    return next((kind for x, kind in _STARTS.items() if re.match(x, start, re.DOTALL)), None)
