"""A bundle's bytes: a tar file with fixed member names, which ends in the digest of all before it.

    format, data/0, data/1, ..., index.json, bootstrap.zip, seal

No name in it is ever used as a path. Python runs a zip file that it finds near a file's end, hence `bootstrap.zip`.
What the data means is the index's business. Every later release must read this layout.
"""

import hashlib
import io
import os
import re
import tarfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO

from runner.backends.image_archives import tar_header, tar_member
from runner.contract.errors import InputError, IntegrityError
from runner.progress import Meter

FORMAT, INDEX, BOOTSTRAP, SEAL = "format", "index.json", "bootstrap.zip", "seal"
SIGNATURE = b"runner bundle 1\n"
END = bytes(2 * tarfile.BLOCKSIZE)
BLOCK_BYTES = 1 << 20
# These keep making and reading a bundle under 500 MB of memory.
MAX_MEMBERS = 150_000
MAX_INDEX_BYTES = 64 * 10**6


class Hasher:
    """SHA-256 on a thread of its own, beside the reading and writing."""

    def __init__(self) -> None:
        self._thread, self._hash = ThreadPoolExecutor(1), hashlib.sha256()
        self._pending: deque[Future[None]] = deque()

    def update(self, block: bytes) -> None:
        if len(block) < BLOCK_BYTES // 4:
            self._wait(0)
            self._hash.update(block)
        else:
            self._pending.append(self._thread.submit(self._hash.update, block))
            self._wait(16)

    def digest(self) -> str:
        self._wait(0)
        return self._hash.hexdigest()

    def restart(self) -> None:
        self._wait(0)
        self._hash = hashlib.sha256()

    def _wait(self, left: int) -> None:
        while len(self._pending) > left:
            self._pending.popleft().result()


@dataclass(frozen=True, slots=True)
class Extent:
    offset: int
    size: int


class Writer:
    def __init__(self, file: BinaryIO, meter: Meter, expected_bytes: int) -> None:
        self._file, self._meter, self._expected = file, meter, expected_bytes
        self._whole, self._member = Hasher(), Hasher()
        self.members: list[str] = []
        self.extents: dict[str, Extent] = {}
        self._add_small(FORMAT, SIGNATURE)

    def add(self, content: IO[bytes], size: int) -> str:
        """Append a data member, and return its digest."""
        if len(self.members) >= MAX_MEMBERS:
            raise too_many_files()
        extent = Extent(self._file.tell() + tarfile.BLOCKSIZE, size)
        for block in tar_member(f"data/{len(self.members)}", size, self._hashed(content, size)):
            self._write(block)
        self.members.append(digest := self._member.digest())
        self.extents.setdefault(digest, extent)
        return digest

    def finish(self, index: bytes, bootstrap: bytes) -> str:
        """Returns the digest of the whole file."""
        if len(index) > MAX_INDEX_BYTES:
            raise too_many_files()
        self._add_small(INDEX, index)
        self._add_small(BOOTSTRAP, bootstrap)
        self._write(_ending(self._whole.digest()))
        self._file.flush()
        return self._whole.digest()

    def _hashed(self, content: IO[bytes], size: int) -> Iterator[bytes]:
        self._member.restart()
        while size and (block := content.read(min(size, BLOCK_BYTES))):
            size -= len(block)
            self._member.update(block)
            yield block
        if size or content.read(1):
            raise IntegrityError(f"{getattr(content, 'name', 'A file')} changed while it was packed.", "Try again.")

    def _add_small(self, name: str, content: bytes) -> None:
        self._write(b"".join(tar_member(name, len(content), iter([content]))))

    def _write(self, block: bytes) -> None:
        self._whole.update(block)
        self._file.write(block)
        self._meter.show("Packing", done := self._file.tell(), max(done, self._expected))


class Reader:
    """Making one reads and checks every byte. `digest` is the whole file's."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self.path, self.size = file, path, os.fstat(file.fileno()).st_size
        self._whole = Hasher()
        self._data: list[Extent] = []
        self.extents: dict[str, Extent] = {}
        self._check_signature()
        with Meter("B") as self._meter:
            name, size = self._header()
            while name == f"data/{len(self._data)}" and len(self._data) < MAX_MEMBERS:
                self._read_data(size)
                name, size = self._header()
            self.index = self._read_small(INDEX, name, size)
            self._read_small(BOOTSTRAP, *self._header())
            ending = _ending(self._whole.digest())
            if self._take(len(ending)) != ending:
                raise self.damaged("its bytes are not those that were packed")
        if file.read(1):
            raise self.damaged("there are bytes after its end")
        self.digest = self._whole.digest()

    def name_data(self, digests: list[str]) -> None:
        """The seal covers these already, so each is compared with its member only when that is opened."""
        if len(digests) != len(self._data):
            raise self.damaged("its members are not those that its index lists")
        self.extents = dict(zip(digests, self._data, strict=True))

    @contextmanager
    def open(self, digest: str, count: Callable[[int], None]) -> Iterator[IO[bytes]]:
        """A data member, checked once more as it is read: a file or a medium can change after verifying."""
        raw = _Member(self._file.fileno(), self.extents[digest], count)
        yield io.BufferedReader(raw)
        while raw.read(BLOCK_BYTES):
            pass
        if raw.hasher.digest() != digest:
            raise self.damaged("a member is not what its index says, or changed after it was verified")

    def damaged(self, how: str) -> IntegrityError:
        return IntegrityError(f"The bundle {self.path} is damaged: {how}.", "Copy it again, or create it again.")

    def _check_signature(self) -> None:
        start = self._file.read(2 * tarfile.BLOCKSIZE)
        self._whole.update(start)
        expected = b"".join(tar_member(FORMAT, len(SIGNATURE), iter([SIGNATURE])))
        if start == expected:
            return
        if expected.startswith(start):
            raise self.damaged("it is cut short")
        if later := re.match(rb"runner bundle ([2-9]|[1-9]\d+)\n", start[tarfile.BLOCKSIZE :]):
            raise IntegrityError(
                f"{self.path} says it has format {later[1].decode()}, and this runner reads format 1.",
                f"Unless it is damaged, it holds a runner that reads it: run `python3 {self.path}`.",
            )
        if start[: tarfile.BLOCKSIZE] == expected[: tarfile.BLOCKSIZE] or SIGNATURE in start:
            raise self.damaged("its first bytes have changed")
        raise InputError(f"{self.path} is not a bundle.", "Give a file that `runner bundle create` wrote.")

    def _header(self) -> tuple[str, int]:
        """Only the header that we would write is accepted, so there are no links, devices or extensions."""
        block = self._take(tarfile.BLOCKSIZE)
        try:
            member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            raise self.damaged("a member's header cannot be read") from None
        if not 0 <= member.size < 1 << 63 or block != tar_header(member.name, member.size):
            raise self.damaged(f"its member {member.name!r} is not a plain file of ours")
        return member.name, member.size

    def _read_data(self, size: int) -> None:
        extent = Extent(self._file.tell(), size)
        if extent.offset + size > self.size:
            raise self.damaged("it is cut short")
        padded = size + -size % tarfile.BLOCKSIZE
        for done in range(0, padded, BLOCK_BYTES):
            self._take(min(BLOCK_BYTES, padded - done))
        self._data.append(extent)

    def _read_small(self, expected: str, name: str, size: int) -> bytes:
        if name != expected or size > MAX_INDEX_BYTES:
            raise self.damaged(f"its member {name!r} does not belong there, or is over the limits")
        content = self._take(size)
        self._take(-size % tarfile.BLOCKSIZE)
        return content

    def _take(self, size: int) -> bytes:
        if len(block := self._file.read(size)) < size:
            raise self.damaged("it is cut short")
        self._whole.update(block)
        self._meter.show("Verifying", self._file.tell(), self.size)
        return block


class _Member(io.RawIOBase):
    def __init__(self, descriptor: int, extent: Extent, count: Callable[[int], None]) -> None:
        self._descriptor, self._position, self._end = descriptor, extent.offset, extent.offset + extent.size
        self.hasher, self._count = Hasher(), count

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = os.pread(self._descriptor, min(len(buffer), self._end - self._position), self._position)
        self.hasher.update(block)
        buffer[: len(block)] = block
        self._position += len(block)
        self._count(len(block))
        return len(block)


def too_many_files() -> InputError:
    return InputError(
        f"A bundle holds up to {MAX_MEMBERS:,} files, whose list may take {MAX_INDEX_BYTES // 10**6} MB.",
        "Give a large set as one zip or tar file.",
    )


def _ending(digest: str) -> bytes:
    return b"".join(tar_member(SEAL, len(digest), iter([digest.encode()]))) + END
