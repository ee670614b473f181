"""One view of the files in a folder, a zip or a tar archive. Nothing is extracted to disk."""

import os
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from geoattack.data.options import DataError, Options, parsing

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

Name = tuple[str, ...]  # the parts of a path


@dataclass(frozen=True)
class Tree:
    files: dict[Name, tuple[int, Callable[[], bytes]]]  # each file's size and reader, in stored order
    options: Options

    def read(self, names: Collection[Name]) -> Iterator[tuple[Name, bytes]]:
        """In stored order, because a compressed tar archive is decompressed afresh at each step back."""
        wanted = set(names)
        if missing := wanted - self.files.keys():
            raise DataError(f"it lacks {'/'.join(min(missing))}")
        self.options.check_size(sum(self.files[name][0] for name in wanted))
        for name, (_, read) in self.files.items():
            if name in wanted:
                with parsing("a whole archive"):
                    content = read()
                yield name, content

    def content(self, name: Name) -> bytes:
        return next(self.read([name]))[1]

    def lines(self, name: Name) -> list[str]:
        return [line.strip() for line in self.content(name).decode("utf-8-sig", "replace").splitlines() if line.strip()]

    def folders_holding(self, *filenames: str) -> list[Name]:
        return sorted({name[:-1] for name in self.files if name[-1] in filenames})


@contextmanager
def open_tree(path: Path, options: Options) -> Iterator[Tree]:
    if path.is_dir():
        yield Tree(dict(_walk(path, ())), options)
    elif path.suffix.lower() == ".zip":
        with parsing("a zip archive"):
            zipped = zipfile.ZipFile(path)
        with zipped:
            entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
            yield _tree({e.filename: (e.file_size, partial(zipped.read, e)) for e in entries}, options)
    else:
        with parsing("a tar archive"):
            tar = tarfile.open(path)  # noqa: SIM115
        with tar:
            yield _tree(_tar_files(tar, options), options)


def _is_junk(part: str) -> bool:
    return part.startswith(".") or part in ("__MACOSX", "__pycache__", "@eaDir")


def _walk(folder: Path, parents: Name) -> Iterator[tuple[Name, tuple[int, Callable[[], bytes]]]]:
    for entry in sorted(folder.iterdir()):
        if _is_junk(entry.name):
            continue
        if not entry.is_dir():
            yield (*parents, entry.name), (entry.stat().st_size, entry.read_bytes)
        elif not (entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())):  # a link back up
            yield from _walk(entry, (*parents, entry.name))


def _tar_files(tar: tarfile.TarFile, options: Options) -> dict[str, tuple[int, Callable[[], bytes]]]:
    def read(member: tarfile.TarInfo) -> bytes:
        stream = tar.extractfile(member)
        assert stream is not None  # members are regular files or hard links to them
        return stream.read()

    files: dict[str, tuple[int, Callable[[], bytes]]] = {}
    with parsing("a tar archive"):
        for member in tar:
            options.check_size(member.offset_data + member.size)  # before it is decompressed to find the next
            if member.isfile() or member.islnk():
                files[member.name] = member.size, partial(read, member)
        # tarfile takes a cut between members for the end, and stops short of gzip's checksum.
        tar.fileobj.seek(0, os.SEEK_END)  # type: ignore[call-arg]
        if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
            raise EOFError("the end-of-archive mark is missing")
    return files


def _tree(files: dict[str, tuple[int, Callable[[], bytes]]], options: Options) -> Tree:
    names = {
        path: tuple(part for part in path.replace("\\", "/").split("/") if part not in ("", ".")) for path in files
    }
    return Tree({name: files[path] for path, name in names.items() if not any(map(_is_junk, name))}, options)
