"""Files that AutoRT's programs fetch once, and then find in the store."""

from __future__ import annotations

import http.client
import os
import shutil
import tempfile
import urllib.request
import zipfile
from pathlib import Path, PurePath

from einsmith.compat.declarations import brief
from einsmith.compat.text_folder import TextFolder
from einsmith.errors import Error, ProgramError
from einsmith.runtime.codec import key_of

_SECONDS = 60
_FOLDER = TextFolder("autort")


def download(name: str | os.PathLike[str], url: str | None = None, is_zip: bool = False) -> str:
    """The path of the file `name`: where it lies already, or where it is fetched to from `url`.

    With `is_zip` the download is an archive. Its one file, or its file of that name, is meant; or
    else all of it, as a folder.
    """
    if not isinstance(name, str | os.PathLike) or not PurePath(name).name or "\0" in str(name):
        raise ProgramError(f"download takes a file's name, not {brief(name)}")
    if os.path.exists(name):
        return os.fspath(name)
    # Only hashes name the folders, so no name can lead outside the store.
    versions = _FOLDER.folder / "downloads" / key_of(os.path.normpath(name))
    own = PurePath(name).name.replace("..", "_")
    if url is None:
        if found := [*versions.glob("*/")]:
            return str(max(found, key=os.path.getmtime) / own)
        raise FileNotFoundError(f"there is no file {os.fspath(name)!r}, and no URL to get it from")
    if not isinstance(url, str) or not url.lower().startswith(("http://", "https://")):
        raise ProgramError(f"download takes an http or https URL, not {brief(url)}")
    place = versions / key_of(url, bool(is_zip))
    if not place.exists():
        try:
            _fetch(url, place, own, is_zip)
        except (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile) as error:
            raise Error(f"could not download {url}: {error}") from None
    return str(place / own)


def _fetch(url: str, place: Path, name: str, is_zip: bool) -> None:
    """`place` appears only once it is whole."""
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=place.parent.parent) as work:
        got, whole = Path(work, "download"), Path(work, "whole")
        with urllib.request.urlopen(url, timeout=_SECONDS) as response, got.open("wb") as file:
            shutil.copyfileobj(response, file)
            if response.length:
                raise OSError(f"the connection ended {response.length:,} bytes early")
        whole.mkdir()
        (_unpacked(got, name) if is_zip else got).rename(whole / name)
        try:
            whole.rename(place)
        except OSError:
            if not place.exists():  # or another process has fetched it meanwhile
                raise


def _unpacked(archive: Path, name: str) -> Path:
    folder = archive.with_name("unpacked")
    with zipfile.ZipFile(archive) as opened:
        size = sum(member.file_size for member in opened.infolist())
        if size > shutil.disk_usage(archive.parent).free:
            raise OSError(f"it unpacks to {size:,} bytes, which the disk has no room for")
        opened.extractall(folder)
    files = [path for path in folder.rglob("*") if path.is_file()]
    meant = files if len(files) == 1 else [path for path in files if path.name == name]
    return meant[0] if len(meant) == 1 else folder
