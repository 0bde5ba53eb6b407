import io
import pickle
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from runner.contract.errors import InputError
from runner.digests import digest_bytes
from runner.sets import containers, open_set
from runner.sets.names import ids_of

FILES = {"a.JPEG": b"1" * 99, "b.jpg": b"2" * 99, "deep/er/c.PNG": b"3" * 99}
CLUTTER = {"notes.txt": b"text", "._b.jpg": b"fork", ".cache/d.png": b"hidden"}
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)


def folder_of(path, files):
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def archive_of(path, files, compression=zipfile.ZIP_DEFLATED):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            for name, data in files.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return path


def read_as_a_stage(found):
    """Each sample's bytes, through the mounts that a stage would get."""
    mounts, contents = found.mounts("x"), []
    for sample in found.as_mounted("x"):
        content, parts = sample.content, sample.content.file.split("/")
        data = Path(mounts["/".join(parts[:3])], *parts[3:]).read_bytes()[content.offset :][: content.size]
        data = zlib.decompress(data, -15) if content.deflated else data
        assert digest_bytes(data) == content.digest
        array = np.frombuffer(data, content.dtype).reshape(content.shape) if content.shape else None
        contents.append(data if array is None else np.moveaxis(array, 0, -1) if content.planar else array)
    return contents


def test_a_folder_is_nested_in_any_letter_case_and_counts_what_it_skips(store, tmp_path):
    found = open_set(store, folder_of(tmp_path / "set", FILES | CLUTTER))
    assert [sample.id for sample in found.samples] == ["a", "b", "deep/er/c"]
    assert (read_as_a_stage(found), found.skipped) == (list(FILES.values()), 3)


@pytest.mark.parametrize("top", ["", "./", "export/"])
@pytest.mark.parametrize(
    ("name", "compression"),
    [
        ("s.zip", zipfile.ZIP_STORED),
        ("s.zip", zipfile.ZIP_DEFLATED),
        ("s.zip", zipfile.ZIP_BZIP2),
        ("s.tar", 0),
        ("s.tar.gz", 0),
    ],
)
def test_an_archive_is_the_same_set_as_its_folder(store, tmp_path, name, compression, top):
    files = {top + name: data for name, data in reversed((FILES | CLUTTER).items())} | {"__MACOSX/b.jpg": b""}
    found = open_set(store, archive_of(tmp_path / name, files, compression))
    assert found.digest == open_set(store, folder_of(tmp_path / "set", FILES)).digest
    assert (read_as_a_stage(found), found.skipped) == (list(FILES.values()), 4)


def test_an_archive_replaced_under_its_name_is_read_again(store, tmp_path):
    digests = {open_set(store, archive_of(tmp_path / "s.zip", {"a.png": data})).digest for data in (b"1", b"2")}
    assert len(digests) == 2


def test_links_are_followed_but_not_in_circles(store, tmp_path):
    folder_of(tmp_path, {"elsewhere/x.png": b"x", "more/y.png": b"y", "set/z.png": b"z"})
    for name, target in {
        "a.png": "../elsewhere/x.png",
        "b": "../more",
        "loop": ".",
        "up": "..",
        "zz.png": "gone",
    }.items():
        (tmp_path / "set" / name).symlink_to(target)
    found = open_set(store, tmp_path / "set")
    assert [sample.id for sample in found.samples] == ["a", "b/y", "z", "zz"]
    assert "No such file" in found.samples.pop().content.error
    assert read_as_a_stage(found) == [b"x", b"y", b"z"]


@pytest.mark.parametrize(
    "layout",
    [
        lambda a: a,
        lambda a: a.transpose(0, 3, 1, 2).copy(),
        lambda a: a.transpose(0, 3, 1, 2).reshape(5, -1),
        np.asfortranarray,
    ],
)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_arrays(store, tmp_path, layout, save):
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(path, layout(PIXELS), **({} if save is np.save else {"labels": np.arange(5)}))
    found = open_set(store, path)
    assert [sample.id for sample in found.samples] == list("01234")
    assert np.array_equal(read_as_a_stage(found), PIXELS)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("binary", [True, False])
def test_cifar_archives_give_the_training_images_and_no_pickle_is_run(store, tmp_path, packed, binary):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    planes = PIXELS.transpose(0, 3, 1, 2).reshape(5, -1)
    parts = {"data_batch_2": planes[2:4], "test_batch": planes[4:], "data_batch_1": planes[:2]}
    if binary:
        files = {f"cifar-10-batches-bin/{n}.bin": np.insert(rows, 0, 7, 1).tobytes() for n, rows in parts.items()}
    else:
        files = {
            f"cifar-10-batches-py/{n}": pickle.dumps({"data": rows, "x": Payload()}, 4) for n, rows in parts.items()
        }
    path = archive_of(tmp_path / "cifar.tar.gz", files) if packed else folder_of(tmp_path / "cifar", files)
    assert np.array_equal(read_as_a_stage(open_set(store, path)), PIXELS[:4])
    assert not (tmp_path / "ran").exists()


def test_the_public_cifar_file(store, shared_files):
    path = shared_files / "cifar10" / "cifar10_train_first2000.npz"
    found = open_set(store, path)
    assert found.count == 2000
    del found.samples[:1995]
    assert np.array_equal(read_as_a_stage(found), np.load(path)["images"][1995:])


def shard(path, numbers):
    rows = [{"image": {"bytes": b"%d" % n, "path": None}, "caption": f"number {n}"} for n in numbers]
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    return path


def test_parquet_shards_are_read_in_order_and_only_as_far_as_needed(store, tmp_path):
    files = [shard(tmp_path / "data/train-0.parquet", range(3)), shard(tmp_path / "data/train-1.parquet", range(3, 9))]
    found = open_set(store, tmp_path / "data")
    assert [(sample.id, sample.prompt) for sample in found.samples] == [(str(n), f"number {n}") for n in range(9)]
    first = containers.list_containers(store, tmp_path, [*files, tmp_path / "never-opened.parquet"], 5)
    assert read_as_a_stage(first) == [b"0", b"1", b"2", b"3", b"4"]
    shard(tmp_path / "data/test-0.parquet", range(2))
    with pytest.raises(InputError, match="several splits: test, train"):
        open_set(store, tmp_path / "data")


def test_captions_beside_images_in_an_archive(store, tmp_path):
    found = open_set(store, archive_of(tmp_path / "s.tar", {"0.txt": b" a cat\r\n", "0.jpg": b"x"}))
    assert [sample.prompt for sample in found.samples] == ["a cat"]


@pytest.mark.parametrize("name", ["s.zip", "s.tar", "s.tar.gz", "s.npy", "s.npz", "s.parquet"])
def test_a_file_cut_short_is_never_read_as_a_smaller_set(store, tmp_path, name):
    path = tmp_path / name
    if name.endswith((".npy", ".npz")):
        (np.save if name.endswith("y") else np.savez)(path, PIXELS)
    elif name.endswith("parquet"):
        shard(path, range(9))
    else:
        archive_of(path, {f"{n}.png": PIXELS[n].tobytes() for n in range(5)})
    path.write_bytes(path.read_bytes()[: 2 * (512 + 3072) if name == "s.tar" else path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        open_set(store, path)


def test_an_archive_that_expands_without_bound_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "ALWAYS_ALLOWED_BYTES", 0)
    with pytest.raises(InputError, match="expands"):
        open_set(store, archive_of(tmp_path / "s.zip", {"a.png": bytes(5_000_000)}))


def test_what_is_no_set_is_refused_with_its_path(store, tmp_path):
    folder_of(tmp_path, {"empty/readme.txt": b"", "movie.mp4": b""})
    np.save(tmp_path / "features.npy", np.zeros((9, 2048)))
    np.save(tmp_path / "objects.npy", np.empty((2, 2, 2), object))
    np.savez(tmp_path / "two.npz", a=PIXELS, b=PIXELS)
    np.savez(tmp_path / "odd.npz", mu=np.zeros(4), sigma=np.zeros((5, 5)))
    for name in ("empty", "absent", "movie.mp4", "features.npy", "objects.npy", "two.npz", "odd.npz"):
        with pytest.raises(InputError, match=name):
            open_set(store, tmp_path / name)


@settings(suppress_health_check=[HealthCheck.too_slow])
@given(st.sets(st.from_regex(r"[ab](\.png)?\.(png|jpg|PNG)", fullmatch=True)))
def test_ids_are_distinct(names):
    assert len(set(ids_of(sorted(names)))) == len(names)
