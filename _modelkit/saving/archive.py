"""The file: a zip of a header, a JSON document and the bytes of its arrays."""

import json
import os
import secrets
import shutil
import zipfile
import zlib
from pathlib import Path

FORMAT = 6
HEADER, DOCUMENT, ARRAYS = "format.json", "model.json", "arrays.bin"
# Unpacked bytes. Parsed JSON takes many times its size in memory, and arrays do not.
LIMITS = {HEADER: 2**12, DOCUMENT: 2**28, ARRAYS: 2**31}
_MAX_FILE = sum(LIMITS.values()) + 2**20
_PACKAGES = ("hetglmm", "curetree")
FilePath = str | os.PathLike[str]


def write_archive(path: FilePath, package: str, document: bytes, arrays: bytearray) -> None:
    """Write beside `path` and then rename, so that a failure leaves any earlier file whole."""
    header = json.dumps({"package": package, "format": FORMAT}).encode()
    members: dict[str, bytes | bytearray] = {HEADER: header, DOCUMENT: document, ARRAYS: arrays}
    for name, content in members.items():
        if len(content) > LIMITS[name]:
            raise ValueError(
                f"The results are too large to save: {_over_limit(name, len(content))}. Save them "
                "without rows, or with fewer resamples."
            )
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of a file in it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent} to save {target.name} in.")
    draft = target.with_name(f".{secrets.token_hex(8)}.saving")
    try:
        with draft.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, draft)
            with zipfile.ZipFile(file, "w") as archive:
                for name, content in members.items():
                    # A bare ZipInfo has no date, so the same results make the same file.
                    archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read_archive(path: FilePath, package: str) -> tuple[int, bytes, bytes]:
    """The format, the document and the arrays, once the header, sizes and checksums have passed."""
    source = Path(path).expanduser()
    if (size := source.stat().st_size) > _MAX_FILE:
        raise ValueError(f"{source} has {size:,} bytes, and no saved model has over {_MAX_FILE:,}.")
    with source.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(_member(archive, HEADER, source))
                _check_header(header, package, source)
                document, arrays = (_member(archive, name, source) for name in (DOCUMENT, ARRAYS))
                return header["format"], document, arrays
        except (
            zipfile.BadZipFile,
            zlib.error,
            json.JSONDecodeError,
            UnicodeDecodeError,
            EOFError,
            LookupError,
            OSError,
            RuntimeError,
            TypeError,
        ) as error:
            raise ValueError(
                f"{source} is not a file that save() wrote, or it is cut short or damaged. Copy "
                "it again from where it was saved. A pickle is read with pickle.load."
            ) from error


def _member(archive: zipfile.ZipFile, name: str, source: Path) -> bytes:
    about = archive.getinfo(name)
    if about.file_size > LIMITS[name]:
        raise ValueError(
            f"{source} is too large to load: {_over_limit(name, about.file_size)}. save() writes "
            "no such file, so get it again from its source."
        )
    if about.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile("Other methods unpack without a bound.")
    with archive.open(about) as member:
        return member.read(about.file_size)  # no further, whatever the stream would unpack to


def _check_header(header: dict, package: str, source: Path) -> None:
    if header["package"] not in _PACKAGES or header["format"] < 1:
        raise KeyError("package")
    if header["package"] != package:
        raise ValueError(
            f"{source} holds {header['package']} results. Open it with {header['package']}.load."
        )
    if header["format"] > FORMAT:
        raise ValueError(
            f"{source} is in format {header['format']}, and this release reads formats up to "
            f"{FORMAT}. Upgrade hetglmm-curetree."
        )


def _over_limit(name: str, size: int) -> str:
    return f"{name} unpacks to {size:,} bytes, and the limit is {LIMITS[name]:,}"
