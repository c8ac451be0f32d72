"""A build on disk: `result.json`, and the files that go beside it."""

import hashlib
import shutil
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from workbench.core.consistency import check_consistency
from workbench.core.errors import WorkbenchError
from workbench.core.files import check_replaceable, read_bytes, replacing_file, replacing_folder
from workbench.core.result import FORMAT_VERSION, CompileResult

RESULT_FILE = "result.json"
IMAGE_FILE = "hbm.bin"
IMAGE_INDEX_FILE = "image.json"
MODEL_FILES = ("tokenizer.json", "preprocessor_config.json", "generation_config.json")
"""Copied from the checkpoint, so that a build runs on its own."""
FINDINGS_FILES = ("accuracy.json", "timings.json")
"""What is learned about a build after it is made."""
MAX_RESULT_BYTES = 1 << 30

_ATTACHED_FILES = (IMAGE_FILE, IMAGE_INDEX_FILE, *MODEL_FILES, *FINDINGS_FILES)
_SIGNATURE = b'{"format_version":'
T = TypeVar("T")


class _Version(msgspec.Struct):
    format_version: int


class _Finding(msgspec.Struct, Generic[T]):
    format_version: int
    result_sha256: str
    data: T


def is_build(folder: Path) -> bool:
    """Whether a folder holds one of our results, even a damaged one."""
    try:
        with member(folder, RESULT_FILE).open("rb") as file:
            head = b"".join(file.read(4096).split())
    except (OSError, WorkbenchError):
        return False
    return head.startswith(_SIGNATURE) and b'"model":' in head and b'"source":{"kind"' in head


def check_destination(folder: Path) -> None:
    """Refuse, before any work is done, a folder that `save` would refuse."""
    check_replaceable(folder, "a build", is_build)


def member(folder: Path, name: str) -> Path:
    """A build's own file. A link could lead outside the folder, so it is refused."""
    path = folder / name
    try:
        is_plain = not path.is_symlink() and (path.is_file() or not path.exists())
    except OSError as error:
        raise WorkbenchError(f"cannot open {path}: {error.strerror}") from None
    if not is_plain:
        raise WorkbenchError(f"{path} is not a plain file; copy the real file into the folder")
    return path


def save(result: CompileResult, folder: Path) -> Path:
    with replacing_folder(folder, "a build", is_build) as staging:
        (staging / RESULT_FILE).write_bytes(msgspec.json.encode(result) + b"\n")
        for attach in result.attachments:
            attach(staging)
        _keep_other_files(folder, staging)
    return folder


def _keep_other_files(old: Path, new: Path) -> None:
    """Carry over what a user put into the build that is being replaced."""
    for entry in list(old.iterdir()) if old.is_dir() else ():
        if entry.name in _ATTACHED_FILES or (new / entry.name).exists():
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)


def _copy_attached(source: Path, expected_sha256: str, destination: Path) -> None:
    """Saving a loaded build brings its image along, while both are as they were."""
    if is_build(source) and result_sha256(source) == expected_sha256 == result_sha256(destination):
        for name in _ATTACHED_FILES:
            if member(source, name).exists():
                shutil.copyfile(source / name, destination / name)


def build_folder(path: str | PathLike[str]) -> Path:
    """The build that a path means: the folder itself, or the one around a `result.json`."""
    folder = Path(path)
    return folder.parent if folder.name == RESULT_FILE and folder.is_file() else folder


def load(path: str | PathLike[str]) -> CompileResult:
    """Open a build."""
    folder = build_folder(path)
    if not member(folder, RESULT_FILE).exists():
        cause = f"it has no {RESULT_FILE}" if folder.exists() else "there is no such folder"
        raise WorkbenchError(f"{folder} is not a build: {cause} ('workbench compile' makes one)")
    data = read_bytes(folder / RESULT_FILE, "build", MAX_RESULT_BYTES)
    try:
        version = msgspec.json.decode(data, type=_Version).format_version
        if version > FORMAT_VERSION:
            raise WorkbenchError(
                f"build {folder} has format version {version}, and this Workbench reads up to "
                f"{FORMAT_VERSION}; upgrade Workbench, or compile the model again"
            )
        result = msgspec.json.decode(data, type=CompileResult)
        check_consistency(result)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise WorkbenchError(f"build {folder} is damaged ({error}); compile it again") from None
    result.attachments.append(partial(_copy_attached, folder, hashlib.sha256(data).hexdigest()))
    return result


def result_sha256(folder: Path) -> str:
    data = read_bytes(member(folder, RESULT_FILE), "build", MAX_RESULT_BYTES)
    return hashlib.sha256(data).hexdigest()


def write_finding(folder: Path, name: str, data: object) -> None:
    """Keep something learned about a build beside it, tied to its present `result.json`."""
    finding = _Finding(FORMAT_VERSION, result_sha256(folder), data)
    with replacing_file(member(folder, name)) as path:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(finding)) + b"\n")


def read_finding(folder: Path, name: str, kind: type[T]) -> T | None:
    """What `write_finding` kept, or None where it is absent, damaged or stale."""
    if not member(folder, name).exists():
        return None
    try:
        data = read_bytes(folder / name, "file", MAX_RESULT_BYTES)
        finding = msgspec.json.decode(data, type=_Finding[msgspec.Raw])
        fresh = finding.result_sha256 == result_sha256(folder)
        return msgspec.json.decode(finding.data, type=kind) if fresh else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
