"""Sets inside files. Each file is read through once, and its listing is kept in the store.

A stage reads images by byte range. Formats that have none (compressed tar, parquet, compressed
NPZ) are copied on the way into one flat file beside the listing.
"""

import json
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from runner.contract.errors import InputError, some_of
from runner.contract.samples import Content, Sample, read_samples, write_samples
from runner.digests import digest_bytes, digest_json
from runner.progress import Meter
from runner.sets.archives import CIFAR_TRAINING, Member, cifar_members, tar_members, zip_members
from runner.sets.model import MAX_SAMPLES, ImageSet
from runner.sets.names import ids_of, is_tiff, without_suffix
from runner.store import Store
from runner.store.hashing import digest_one
from runner.store.seals import kept_folder

# Raise this when a reader changes what it lists.
LISTING_VERSION = 3
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 2 << 30
TAR = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
CIFAR_BATCH = re.compile(r"(data_batch_\d|test_batch)(\.bin)?")
SPOOL = "spool"
SPLIT = re.compile(r"(?:^|/)(train|test|val|valid|validation)(?=[-_./])")


def is_container(name: str) -> bool:
    return name.lower().endswith((".zip", ".parquet", ".npy", ".npz", *TAR)) or bool(CIFAR_BATCH.fullmatch(name))


def containers_among(names: list[str]) -> list[str]:
    """In a folder without image files: CIFAR's training batches, or the shards of one split."""
    if batches := [name for name in names if CIFAR_TRAINING.search(name)]:
        return batches
    shards = [name for name in names if name.lower().endswith((".parquet", *TAR))]
    if len(splits := {match[1] for name in shards if (match := SPLIT.search(name))}) > 1:
        raise InputError(
            f"The folder holds several splits: {some_of(sorted(splits))}.",
            "Give one split's file, or a folder with only its shards.",
        )
    return shards


def list_containers(
    store: Store, path: Path, files: list[Path], limit: int | None = None, *, as_named: bool = False
) -> ImageSet:
    """The images of `files`, one after the other. With a limit, reading stops there.

    `as_named`: the files are stored under other names, and `path` gives their format.
    """
    samples: list[Sample] = []
    roots: list[str] = []
    skipped = 0
    for file in files:
        if len(samples) == limit:
            break
        remaining = None if limit is None else limit - len(samples)
        try:
            entry = store.hold("sets", digest_json([LISTING_VERSION, digest_one(store, file), remaining])[:32])
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}.", "Check its permissions.") from None
        kept_folder(store, entry, partial(_read_through, path if as_named else file, file, limit=remaining))
        places = {"": str(file.resolve()), SPOOL: str(entry / SPOOL)}
        found = read_samples(entry / "samples.jsonl")
        roots += sorted({places[sample.content.file] for sample in found if sample.content})
        for sample in found:
            assert sample.content
            sample.content.file = places[sample.content.file]
            # Rows of arrays and tables have no names: they are numbered through all the files.
            sample.id = sample.id or str(len(samples))
            samples.append(sample)
        skipped += json.loads((entry / "skipped.json").read_text())
    if len({sample.id for sample in samples}) < len(samples):
        raise InputError(f"{path} holds several images under one name.", "Unpack it and give the folder.")
    return ImageSet(path, samples, roots, skipped)


def _members(named: Path, file: Path) -> Iterator[Member | None]:
    name = named.name.lower()
    if name.endswith(".zip"):
        return zip_members(file)
    if name.endswith(TAR):
        return tar_members(file)
    if name.endswith(".parquet"):
        from runner.sets.tables import parquet_members

        return parquet_members(file)
    if name.endswith((".npy", ".npz")):
        from runner.sets.arrays import array_members

        return array_members(file)
    return cifar_members(named.resolve().as_posix(), file.read_bytes())


def _read_through(named: Path, file: Path, entry: Path, limit: int | None) -> None:
    members: list[Member] = []
    contents: list[Content] = []
    captions: dict[str, str] = {}
    skipped = expanded = 0
    allowed = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * file.stat().st_size)
    try:
        with (entry / SPOOL).open("wb") as spool, Meter() as meter:
            for member in _members(named, file):
                if member is None or member.is_caption:
                    skipped += 1
                    captions |= {member.name[:-4]: member.prompt or ""} if member else {}
                    continue
                expanded += len(member.data)
                if expanded > allowed or len(members) >= MAX_SAMPLES:
                    raise ValueError(f"it expands to over {MAX_EXPANSION} times its size or {MAX_SAMPLES:,} images")
                content = replace(member.content, digest=digest_bytes(member.data), is_tiff=is_tiff(member.name))
                if content.size is None:
                    content = replace(content, file=SPOOL, offset=spool.tell(), size=len(member.data))
                    spool.write(member.data)
                contents.append(content)
                members.append(replace(member, data=b""))
                meter.show(f"Reading {named.name}", len(members), limit or 0)
                if len(members) == limit:
                    break
    except (ValueError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(
            f"{named} cannot be read: {error}.",
            "If it is damaged, fetch it again. docs/sets.md lists the formats.",
        ) from None
    write_samples(entry / "samples.jsonl", _in_order(members, contents, captions))
    (entry / "skipped.json").write_text(str(skipped))


def _in_order(members: list[Member], contents: list[Content], captions: dict[str, str]) -> list[Sample]:
    """An archive lists as its unpacked folder would, so that both give the same numbers."""
    pairs = sorted(zip(members, contents, strict=True), key=lambda pair: pair[0].name)
    names = [member.name for member, _ in pairs]
    tops = {name.partition("/")[0] if "/" in name else None for name in names}
    if len(tops) == 1 and None not in tops:
        names = [name.partition("/")[2] for name in names]
    return [
        Sample(id, member.prompt or captions.get(without_suffix(member.name)), content=content)
        for id, (member, content) in zip(ids_of(names), pairs, strict=True)
    ]
