"""What installed bundles add to the store's own locks."""

from pathlib import Path

from runner.store import BUNDLES, Store


def in_bundles(store: Store, name: str) -> list[Path]:
    """The bundles' files of that name, the latest installed first."""
    return sorted(store.root.glob(f"{BUNDLES}/*/{name}"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
