"""Images on their way out of and into an engine, as streams. Where their bytes are kept is the caller's business."""

import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Annotated

from pydantic import BaseModel, Field

from runner.contract.errors import ResourceError

if TYPE_CHECKING:
    from docker import APIClient

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
# Beside these, an archive has notes for other readers.
MANIFEST = "manifest.json"
NOTES = ("VERSION", "json", "repositories", "index.json", "oci-layout")


class SavedImage(BaseModel):
    """An image by the digests of its parts, so that a layer which several share is kept once."""

    name: str
    # What the backend's `identity` gave where the image was saved.
    identity: str
    config: Sha256
    layers: list[Sha256]


def save_images(
    api: "APIClient", identities: Mapping[str, str], keep: Callable[[IO[bytes], int], str]
) -> list[SavedImage]:
    """Hand each part of the named images, with its size, to `keep`, which returns its digest."""
    digests, manifest = {}, []
    # The SDK saves only one image at a time, which would repeat the shared layers.
    address = f"{api.base_url}/v{api.api_version}/images/get"
    with api.get(address, params={"names": list(identities)}, stream=True, timeout=None) as response:
        if not response.ok:
            raise ResourceError(f"The engine cannot save its images: {response.text.strip()}", "Check its disk.")
        try:
            archive = tarfile.open(fileobj=response.raw, mode="r|", bufsize=1 << 20)  # noqa: SIM115
            links = {}
            for member in archive:
                if member.issym():
                    links[member.name] = posixpath.normpath(f"{posixpath.dirname(member.name)}/{member.linkname}")
                elif member.isfile() and posixpath.basename(member.name) not in NOTES:
                    content = archive.extractfile(member)
                    assert content
                    if member.name == MANIFEST:
                        manifest = json.load(content)
                    else:
                        digests[member.name] = keep(content, member.size)
        except _stream_failures() as error:
            raise ResourceError(f"The engine stopped while saving images: {error}", "Check its disk.") from None
    digests |= {name: digests[target] for name, target in links.items()}
    images = []
    for name, identity in identities.items():
        tags = api.inspect_image(name)["RepoTags"] or []
        entry = next((e for e in manifest if set(e["RepoTags"] or []) & set(tags)), None)
        if entry is None:
            raise ResourceError(f"The engine saved no image named {name}.", "Give the image a tag, and use that.")
        layers = [digests[layer] for layer in entry["Layers"]]
        images.append(SavedImage(name=name, identity=identity, config=digests[entry["Config"]], layers=layers))
    return images


def _stream_failures() -> tuple[type[Exception], ...]:
    from urllib3.exceptions import HTTPError

    return tarfile.TarError, HTTPError


def loadable_archive(
    images: Sequence[SavedImage], size_of: Callable[[str], int], blocks_of: Callable[[str], Iterator[bytes]]
) -> Iterator[bytes]:
    """What `docker load` takes. The manifest is last, so that an archive which breaks off loads nothing."""
    for digest in dict.fromkeys(part for image in images for part in (image.config, *image.layers)):
        yield from tar_member(digest, size_of(digest), blocks_of(digest))
    entries = [{"Config": image.config, "RepoTags": [image.name], "Layers": image.layers} for image in images]
    manifest = json.dumps(entries).encode()
    yield from tar_member(MANIFEST, len(manifest), iter([manifest]))
    yield bytes(2 * tarfile.BLOCKSIZE)


def tar_member(name: str, size: int, blocks: Iterator[bytes]) -> Iterator[bytes]:
    yield tar_header(name, size)
    yield from blocks
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)


def tar_header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.GNU_FORMAT)
