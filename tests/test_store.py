import os
import subprocess
import sys
import time
from contextlib import closing

from runner.digests import digest_bytes
from runner.store import Store, hashing
from runner.store.gc import collect


def entry(home, name, size, age):
    (path := home / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_a_digest_is_remembered_until_the_file_changes_in_any_way(store, tmp_path, monkeypatch):
    reads, digest_file = [], hashing.digest_file
    monkeypatch.setattr(hashing, "digest_file", lambda path: reads.append(path) or digest_file(path))
    (file := tmp_path / "weights").write_bytes(b"one")
    time.sleep(0.05)
    assert [hashing.digest_one(store, file) for _ in range(2)] == [digest_bytes(b"one")] * 2
    assert len(reads) == 1
    before = file.stat()
    for content in (b"two", b"six"):
        file.write_bytes(content)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert hashing.digest_one(store, file) == digest_bytes(content)


def test_gc_takes_the_least_recently_used_and_computed_before_downloaded(store, home):
    download = entry(home, "assets/a", 1000, age=300)
    old, recent = entry(home, "cache/n/g/old", 1000, age=200), entry(home, "scores/recent", 1000, age=100)
    assert collect(store, 0, dry_run=True).freed == 3000
    assert collect(store, 2500).remaining == 2000
    assert [path.exists() for path in (download, old, recent)] == [True, False, True]
    collect(store, 1000)
    assert [path.exists() for path in (download, recent)] == [True, False]


def test_a_folder_of_the_users_own_is_never_taken_for_a_store(cli, home):
    thesis = entry(home, "code/thesis.py", 10, age=1)
    assert "RUNNER_HOME" in cli("gc", "--max-size=0", expect=2).stderr
    assert thesis.exists()


def test_gc_spares_a_live_run_and_not_a_killed_one(cli, home):
    Store().close()
    pack, other = entry(home, "cache/live/g/pack", 1000, age=900), entry(home, "cache/idle/g/pack", 1000, age=1)
    program = (
        "from runner.store import Store; s = Store(); s.hold('cache', 'live'); print(s.scratch(), flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as run:
        scratch = home / run.stdout.readline().strip()
        assert cli.json("gc", "--max-size=0")["in_use"] == 1000
        assert [path.exists() for path in (pack, scratch, other)] == [True, True, False]
        run.kill()
    with closing(Store()) as store:
        collect(store, 0)
    assert not pack.exists() and not scratch.exists()
    assert list((home / "leases").iterdir()) == []


def test_gc_leaves_the_hub_cache_and_strangers_files_alone(store, home, tmp_path):
    outside, stranger = entry(tmp_path, "hub-cache/blob", 10, age=1), entry(home, "notes.txt", 10, age=1)
    (home / "assets/a").mkdir(parents=True)
    (home / "assets/a/content").symlink_to(outside)
    collect(store, 0)
    assert outside.exists() and stranger.exists() and not (home / "assets/a").exists()
