"""A folder for each shard's request, result and log, whose other files all land in one place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.contract.messages import Request, Shard


def shard_names(count: int) -> list[str]:
    """A lone process works in the stage's folder itself."""
    return [f"shard-{number}" for number in range(1, count + 1)] if count > 1 else [""]


def shared_out(request: Request, shards: list[str]) -> dict[str, dict[str, Request]]:
    """For a stage that cuts its work itself: the same request for each shard, but for its `shard` setting."""
    shares = {name: {"shard": Shard(index=i, count=len(shards)).model_dump()} for i, name in enumerate(shards)}
    return {name: {name: request.model_copy(update={"settings": request.settings | s})} for name, s in shares.items()}


@contextmanager
def sharing(folders: Iterable[Path], shards: list[str], names: Iterable[str]) -> Iterator[None]:
    """Link `names` in each shard's folder to its parent's. So nothing is merged, and any number of shards resumes."""
    links = [folder / shard / name for folder in folders for name in names for shard in shards if shard]
    for link in links:
        (link.parent.parent / link.name).mkdir(parents=True, exist_ok=True)
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(Path("..", link.name))
    try:
        yield
    finally:
        for link in links:
            link.unlink(missing_ok=True)
