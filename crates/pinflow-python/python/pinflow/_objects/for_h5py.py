"""h5py's data sets."""

import contextlib
import math
import os
import sys
from typing import Any

from pinflow import _native
from pinflow._arguments import is_path, split_name
from pinflow._numbers import is_instance
from pinflow._objects.alike import is_alike

# A virtual set may be made of virtual sets, and even of itself.
_DEEPEST = 16
_EXTENSIONS = (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx", ".nx5", ".cxi")


def dataset_of(value: Any) -> _native.Dataset | None:
    dataset = _opened(value)
    if dataset is None:
        _check_sources(value, _DEEPEST)
    return dataset


def check_sources(value: Any) -> None:
    """Raises if it is a virtual set, or a view of one such as ``astype`` gives, that lacks data."""
    if type(value).__module__.startswith("h5py."):
        value = getattr(value, "_dset", value)
    if is_instance(value, "h5py", "Dataset"):
        _check_sources(value, _DEEPEST)


def check_closed(output: Any) -> None:
    """Raises if this process has the output's file open for writing.

    Replacing that file would lose h5py's writes. HDF5's file lock shows this only if locking is on.
    """
    if "h5py" not in sys.modules or not is_path(output):
        return
    file, _ = split_name(output)
    if not (file.lower().endswith(_EXTENSIONS) and os.path.isfile(file)):
        return
    if any(os.path.isfile(p) and os.path.samefile(p, file) for p in _files_being_written()):
        raise ValueError(f"cannot write {file}: h5py has it open for writing. Close it first")


def _opened(value: Any) -> _native.Dataset | None:
    file = value.file
    is_plain = type(value) is sys.modules["h5py"].Dataset and value.shape is not None
    if not is_plain or file.mode != "r" or file.swmr_mode or value.external or _prefixes(value):
        return None
    path = _path_of(file)
    # A name that is not UTF-8 comes as bytes.
    if path is None or not isinstance(value.name, str) or file.get(value.name) != value:
        return None
    being_written = _files_being_written() if value.is_virtual else []
    try:
        dataset = _native.open_if_supported(path, value.name)
    except (OSError, ValueError):
        # HDF5 reports most faults by itself, but not those of a virtual set's sources.
        if value.is_virtual and not being_written:
            raise
        return None
    if dataset is None or not is_alike(dataset, value) or any(map(dataset.reads, being_written)):
        return None
    return dataset


def file_of(value: Any) -> str | None:
    """The path of its file, if it is an h5py data set in an ordinary file."""
    return _path_of(value.file) if is_instance(value, "h5py", "Dataset") else None


def _prefixes(value: Any) -> list[str]:
    """The folders in which HDF5 has been told to look for a virtual set's sources."""
    own = os.fsdecode(value.id.get_access_plist().get_virtual_prefix())
    return list(filter(None, [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), own]))


def _path_of(file: Any) -> str | None:
    """A path that leads to the open file now. Its name may not, after a change of directory."""
    if file.driver != "sec2":
        return None
    descriptor = file.id.get_vfd_handle()
    for path in (os.path.abspath(file.filename), os.path.realpath(f"/proc/self/fd/{descriptor}")):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return str(path)
    return None


def _files_being_written() -> list[str]:
    """The files that h5py has open for writing in this process. They may have unflushed writes."""
    h5py = sys.modules["h5py"]
    open_objects = h5py.h5f.get_obj_ids(
        types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP
    )
    files = (h5py.File(h5py.h5i.get_file_id(each)) for each in open_objects)
    return [_path_of(file) or file.filename for file in files if file.mode != "r"]


def _check_sources(value: Any, depth: int) -> None:
    """Raises where HDF5 would give fill values for a virtual set's missing or short source."""
    if not value.is_virtual or not depth:
        return
    h5py = sys.modules["h5py"]
    master = _path_of(value.file) or value.file.filename
    for mapping in value.virtual_sources():
        # A pattern stands for as many sources as there are.
        if "%b" in mapping.file_name + mapping.dset_name:
            continue
        name = mapping.file_name.replace("%%", "%")
        problem = f"the virtual set {value.name} of {master} needs {mapping.dset_name} of {name}"
        with contextlib.ExitStack() as stack:
            file = value.file
            if name != ".":
                path = _source_path(name, os.path.dirname(master), _prefixes(value))
                if path is None:
                    raise FileNotFoundError(f"{problem}, but that file is missing")
                file = stack.enter_context(h5py.File(path, "r", swmr=value.file.swmr_mode))
            source = file.get(mapping.dset_name.replace("%%", "%"))
            if not isinstance(source, h5py.Dataset):
                raise ValueError(f"{problem}, but that file has no such data set")
            if _is_short(source.shape, mapping):
                raise ValueError(f"{problem}, but its shape is only {source.shape}")
            _check_sources(source, depth - 1)


def _source_path(name: str, beside: str, prefixes: list[str]) -> str | None:
    """Where HDF5 finds a source."""
    folders = [*(prefix.replace("${ORIGIN}", beside) for prefix in prefixes), beside, ""]
    is_absolute = os.path.isabs(name)
    relative = os.path.basename(name) if is_absolute else name
    places = [os.path.join(folder, relative) for folder in folders]
    return next(filter(os.path.exists, [name] * is_absolute + places), None)


def _is_short(shape: tuple[int, ...], mapping: Any) -> bool:
    h5s = sys.modules["h5py"].h5s
    wanted = mapping.src_space
    if wanted.get_select_type() == h5s.SEL_ALL:
        return bool(math.prod(shape) < mapping.vspace.get_select_npoints())
    if wanted.get_select_type() == h5s.SEL_NONE:
        return False
    if wanted.is_regular_hyperslab() and any(
        h5s.UNLIMITED in part for part in wanted.get_regular_hyperslab()
    ):
        return False
    last = wanted.get_select_bounds()[1]
    return len(last) != len(shape) or any(at >= n for at, n in zip(last, shape, strict=True))
