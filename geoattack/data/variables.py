"""Reads the named arrays of NumPy, torch and MATLAB files. Nothing in a file is ever run."""

import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from geoattack.data.options import DataError, Options, parsing


class Unreadable(NamedTuple):
    """A variable that is an error only if it is needed."""

    reason: str


Variables = dict[str, np.ndarray | Unreadable]

_PICKLED = Unreadable("holds pickled Python objects, which could run code; save numbers, or text with .astype(str)")
_OPAQUE = Unreadable("is a MATLAB object (string, categorical or table); save it with cellstr() or double()")
_MAT_COMPRESSED = 15


def read_npy(path: Path, options: Options) -> Variables:
    options.check_size(path.stat().st_size)
    with parsing("a NumPy .npy file"), path.open("rb") as stream:
        return {path.stem: _npy(stream)}


def read_npz(path: Path, options: Options) -> Variables:
    with parsing("a NumPy .npz file"), zipfile.ZipFile(path) as archive:
        options.check_size(sum(member.file_size for member in archive.infolist()))
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        return {name.removesuffix(".npy"): _npy(archive.open(name)) for name in names}


def _npy(stream: Any) -> np.ndarray | Unreadable:
    try:
        return np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):
            return _PICKLED
        raise


def read_torch(path: Path, options: Options) -> Variables:
    # Plain data that people save beside tensors. The dtype of Python objects is left out.
    dtypes = {type(np.dtype(code)) for code in "?SU" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
    plain: list[Any] = [TensorDataset, np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.int64().__reduce__()[0]]
    with parsing("a file of torch.save"):
        options.check_size(path.stat().st_size)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                options.check_size(sum(member.file_size for member in archive.infolist()))
        try:
            with torch.serialization.safe_globals([*plain, *dtypes]):
                saved = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise DataError(f"its pickle would run code ({named[1]}); save a dict of tensors instead") from None
            raise pickle.UnpicklingError("it holds something other than tensors, numbers and text") from None
        saved = saved.tensors if isinstance(saved, TensorDataset) else saved
        if isinstance(saved, tuple | list) and len(saved) > 2 and all(_is_pair(item) for item in saved):
            saved = list(zip(*saved, strict=True))  # list(dataset)
        if _is_pair(saved) and _shape(saved[0]) != _shape(saved[1]):
            saved = dict(zip("xy", saved, strict=True))
        elif isinstance(saved, tuple | list) and len(set(map(_shape, saved))) > 1:
            saved = dict(enumerate(saved))
        return _flatten(saved if isinstance(saved, Mapping) else {path.stem: saved})


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value), *_shape(value[0])) if isinstance(value, tuple | list) else tuple(getattr(value, "shape", ()))


def read_mat(path: Path, options: Options) -> Variables:
    with parsing("a MATLAB file", extra="hdf5"):
        from scipy.io import matlab

        version = matlab.matfile_version(path)[0]
        if version == 2:
            return _flatten(_read_hdf5(path, options))
        options.check_size(_mat5_size(path) if version == 1 else path.stat().st_size)
        stored = matlab.loadmat(path)
        # MATLAB stores whole doubles in the narrowest type, and only a declared uint8 is taken for pixels.
        doubles = {name for name, _, declared in matlab.whosmat(path) if declared == "double"}
        return _flatten(
            {
                name: _from_mat5(value * 1.0 if name in doubles else value)
                for name, value in stored.items()
                if not name.startswith("__")
            }
        )


def _mat5_size(path: Path) -> int:
    """From each variable's tag; `whosmat` does not see inside cells and structs."""
    total = 0
    with path.open("rb") as stream:
        tag = struct.Struct("<II" if stream.read(128).endswith(b"IM") else ">II")
        while header := stream.read(tag.size):
            element, length = tag.unpack(header)
            end = stream.tell() + length
            if element == _MAT_COMPRESSED:
                _, length = tag.unpack(zlib.decompressobj().decompress(stream.read(1024), tag.size))
            total += length
            stream.seek(end)
    return total


def _from_mat5(value: Any) -> Any:
    from scipy.io.matlab import MatlabOpaque

    if isinstance(value, MatlabOpaque):
        return _OPAQUE
    if not isinstance(value, np.ndarray):
        return Unreadable("is sparse; save it with full()")
    if value.dtype.names:
        fields = {name: [_from_mat5(item) for item in value[name].ravel("F")] for name in value.dtype.names}
        return {name: items[0] if value.size == 1 else items for name, items in fields.items()}
    return [_from_mat5(cell) for cell in value.ravel("F")] if value.dtype == object else value


def _read_hdf5(path: Path, options: Options) -> dict[str, Any]:
    """MATLAB's -v7.3: HDF5 with the axes reversed, text as UTF-16 and cells as references."""
    import h5py

    total = 0

    def count(_: str, node: Any) -> None:
        nonlocal total
        if isinstance(node, h5py.Dataset):
            if node.external or node.is_virtual:
                raise DataError("it points to data in other files, which MATLAB never writes")
            total += node.nbytes

    def read(node: Any) -> Any:
        if "MATLAB_object_decode" in node.attrs:
            return _OPAQUE
        if isinstance(node, h5py.Group):
            own = [name for name in node if isinstance(node.get(name, getlink=True), h5py.HardLink)]
            return {name: read(node[name]) for name in own if not name.startswith("#")}
        text = node.attrs.get("MATLAB_class") == b"char"
        if node.attrs.get("MATLAB_empty"):  # the data is then only the shape
            return np.array([""] if text else [])
        values = np.asarray(node[()]).T
        if h5py.check_ref_dtype(node.dtype):
            return [read(file[reference]) for reference in values.ravel("F")]
        if text:
            return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in values])
        return values.astype(bool) if node.attrs.get("MATLAB_class") == b"logical" else values

    with h5py.File(path, "r") as file:
        file.visititems(count)
        options.check_size(total)
        return read(file)


def _flatten(tree: Mapping[Any, Any], prefix: str = "") -> Variables:
    """Nested dicts and structs become dotted names."""
    variables: Variables = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            variables |= _flatten(value, f"{prefix}{key}.")
        else:
            variables[f"{prefix}{key}"] = _as_array(value)
    return variables


def _as_array(value: Any) -> np.ndarray | Unreadable:
    if isinstance(value, Unreadable):
        return value
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, list | tuple) or not value:
        return np.asarray(value)
    items = [item for item in map(_as_array, value) if isinstance(item, np.ndarray)]
    if len(items) < len(value) or len({item.shape for item in items}) > 1:
        return Unreadable("is a list or cell array whose items are not arrays of one shape")
    stacked = np.stack(items)
    # MATLAB has no scalars or vectors, only 1 x n matrices.
    return stacked.reshape(len(items), -1) if stacked.ndim == 3 and 1 in stacked.shape[1:] else stacked


READERS = {".npz": read_npz, ".npy": read_npy, ".pt": read_torch, ".pth": read_torch, ".mat": read_mat}
