import base64
import io
import zipfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import runner
from runner.contract.errors import InputError
from runner.report import add_report
from runner.report.thumbnails import locate, thumbnail
from runner.results.record import read_record
from runner.sets import open_set
from tests.comparison.runs import HOSTILE, edit, make_large_runs, make_run, normal
from tests.pictures import picture, picture_folder

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SCORES = normal(0, 8)


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a report offline. It must raise no error, open no dialog and ask for no other file."""
    page, trouble = browser.new_context(offline=True).new_page(), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda happened: trouble.append(happened))
    page.on("request", lambda asked: asked.is_navigation_request() or asked.url[:5] == "data:" or trouble.append(asked))
    yield lambda path: page.goto(path.as_uri()) and page
    page.context.close()
    assert trouble == []


def pictured_run(folder, scores=SCORES, prompt="picture", **options):
    picture_folder(folder.with_name("pictures"), range(8))
    rows = [{"image": f"images/{n:03d}.png", "prompt": f"{prompt} {n}"} for n in range(8)]
    make_run(folder, rows=rows, clip=scores, lpips=scores, **options)
    folder.with_name("pictures").rename(folder / "images")
    return folder


def shown(page):
    return [int(id) for id in page.locator("article .id").all_inner_texts()]


def decoded(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


@pytest.mark.slow
def test_a_run_s_report_has_every_part_and_sorts_by_each_score(visit, tmp_path):
    fields = {
        "curve": [{"count": count, "metrics": {"clip": 1 / count}} for count in (2, 4, 8)],
        "published": [
            {"label": "Paper", "values": {"clip": 28.67}},
            {"label": "Other", "values": None, "differs": ["size"]},
        ],
        "categories": {"animals": {"clip": {"value": 1.5, "ci95": (1, 2)}}},
    }
    run = pictured_run(tmp_path / "run", fields=fields)
    edit(run, "counts.dropped", [{"id": "lost", "reason": "truncated file"}])
    page = visit(runner.write_report(run))
    low, high = read_record(run).evaluation.metrics["clip"].ci95
    text = page.inner_text("body")
    for expected in (f"{low:.4f} to {high:.4f}", "28.67", "Other: size", "animals", "truncated file", "sampler.steps"):
        assert expected in text
    assert (page.locator("#curves circle").count(), page.locator("#distributions svg").count()) == (3, 2)
    rising = np.argsort(SCORES).tolist()
    assert shown(page) == rising[::-1]
    page.check("[value=worst]")
    assert shown(page) == rising
    page.select_option("#score", "lpips")
    assert shown(page) == rising[::-1]
    first = page.locator("article img").first
    assert first.evaluate("image => image.decode().then(() => image.naturalWidth)") == 32
    assert decoded(first.get_attribute("src")).tobytes() == picture(rising[-1]).tobytes()


@pytest.mark.slow
def test_a_comparison_shows_the_largest_change_side_by_side_and_text_as_text(visit, tmp_path):
    changes = np.array([0, 0.1, 0, 0, 0, -3, 2, 0])
    base = pictured_run(tmp_path / "base", prompt=HOSTILE + "</script>")
    other = pictured_run(tmp_path / "<b>other", SCORES + changes, fields={"warnings": [HOSTILE]})
    runner.compare(base, other, fail_if_worse="clip", output=tmp_path / "out")
    page = visit(tmp_path / "out/report.html")
    assert shown(page)[:3] == [5, 6, 1]
    assert page.locator("article").first.locator("img").count() == 2
    assert page.locator(".prompt").first.text_content() == HOSTILE.replace("\x1b", "?") + "</script> 5"
    assert page.inner_text("h1") == "<b>other against base"
    assert page.locator("img:not([src^='data:']), a, h1 *").count() == 0
    assert page.locator(".verdict").all_inner_texts() == ["no clear difference"] * 2
    assert "can detect" in page.inner_text(".gate")


@pytest.mark.slow
def test_a_report_of_30_000_samples_is_small_and_shows_the_extremes(visit, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (192, 192, 3), np.uint8))
    runs = make_large_runs(tmp_path, 30_000, noise)
    report = runner.write_report(*runs, output=tmp_path / "report.html")
    assert report.stat().st_size < 20e6
    page, last = visit(report), read_record(runs[1])
    page.select_option("#score", "vqa")
    page.check("[value=worst]")
    assert page.locator("article .id").first.inner_text() == last.ids[last.columns["vqa"].argmin()]


@pytest.mark.parametrize("kind", ["folder", "zip", "npy"])
def test_a_scored_set_is_pictured_from_where_it_lies_until_it_changes(store, tmp_path, kind):
    path = picture_folder(tmp_path / "set", range(3))
    if kind == "zip":
        with zipfile.ZipFile(path := tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for file in (tmp_path / "set").iterdir():
                archive.write(file, file.name)
    elif kind == "npy":
        np.save(path := tmp_path / "set.npy", np.stack([picture(n) for n in range(3)]).transpose(0, 3, 1, 2))
    images = open_set(store, path)
    run = make_run(tmp_path / "run", rows=[{"id": sample.id} for sample in images.samples], clip=SCORES[:3])
    add_report(run, images)
    assert (run / "report.html").read_text().count("data:image/png") == 3
    [content] = locate(read_record(run), {images.samples[1].id}).values()
    assert decoded(thumbnail(content)).tobytes() == picture(1).tobytes()
    picture(9).save(content.file, "PNG")
    assert thumbnail(content) is None


def test_missing_broken_and_outside_images_are_left_out(tmp_path):
    run = pictured_run(tmp_path / "run")
    for name in ("000", "001"):
        (run / f"images/{name}.png").unlink()
    (run / "images/001.png").symlink_to(picture_folder(tmp_path / "private", [0]) / "000.png")
    (run / "images/002.png").write_bytes(b"torn")
    assert runner.write_report(run).read_text().count("data:image/png") == 5


def test_a_report_replaces_nothing_unasked(cli, tmp_path):
    run = make_run(tmp_path / "run", clip=np.ones(5), **{"is": {"value": 3}})
    (run / "report.html").write_text("mine")
    add_report(run)
    assert "--overwrite" in cli("report", run, expect=2).stderr
    assert (run / "report.html").read_text() == "mine"
    cli("report", run, "--overwrite")
    assert "<h1>run</h1>" in (run / "report.html").read_text()
    with pytest.raises(InputError, match="ends in"):
        runner.write_report(run, output=run / "metrics.json", overwrite=True)
