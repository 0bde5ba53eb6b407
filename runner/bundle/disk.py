"""What a disk's refusal means for a bundle."""

from collections.abc import Iterator
from contextlib import contextmanager

from runner.contract.errors import InputError, ResourceError


@contextmanager
def disk_errors(undone: str) -> Iterator[None]:
    try:
        yield
    except (PermissionError, FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"{error}. Nothing was {undone}.", "Check the path and its permissions.") from None
    except OSError as error:
        raise ResourceError(
            f"{error}. Nothing was {undone}.", "Free some space, or use another disk. FAT32 holds no file over 4 GB."
        ) from None
