import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import runner
from runner.clocks import time_grid
from runner.contract.errors import InputError, IntegrityError
from runner.text import markdown_table, one_line
from tests.comparison.runs import HOSTILE, edit, make_run, normal

PROMPTS, NOISE = 30 + 5 * normal(0), normal(1) - normal(1).mean()


@pytest.fixture
def a(tmp_path):
    return make_run(tmp_path / "a", clip=PROMPTS, lpips=PROMPTS, ssim=PROMPTS, **{"is": {"value": 5}})


@pytest.fixture
def b(tmp_path):
    """Lower by 0.5 in two metrics, which only pairing can show."""
    lower = PROMPTS + NOISE - 0.5
    return make_run(tmp_path / "b", model="b", clip=lower, lpips=lower, ssim=PROMPTS + NOISE, **{"is": {"value": 6}})


def verdicts(comparison):
    return {name: found.verdict for name, found in comparison.contrasts[0].metrics.items()}


def test_each_metric_gets_a_difference_an_interval_and_a_verdict(cli, a, b):
    result = cli.json("compare", a, b, RUNNER_HOME=cli.folder / "store")
    [contrast] = result["contrasts"]
    expected = {"clip": "worse", "lpips": "better", "ssim": "no clear difference", "is": "no interval"}
    assert {name: found["verdict"] for name, found in contrast["metrics"].items()} == expected
    assert contrast["paired"] and contrast["metrics"]["clip"]["difference"] == pytest.approx(-0.5)
    assert result == runner.compare(a, b).model_dump(mode="json")
    assert sorted(path.name for path in cli.folder.iterdir()) == ["a", "b"]


def test_samples_pair_by_id_and_not_by_position(a, tmp_path):
    rows = [{"id": f"{n:05d}"} for n in range(200)]
    turned = make_run(tmp_path / "turned", rows=rows[::-1], clip=(PROMPTS - 0.1 + NOISE / 10)[::-1])
    others = make_run(tmp_path / "others", rows=[{"id": f"x{n}"} for n in range(200)], clip=PROMPTS - 0.1)
    assert verdicts(runner.compare(a, turned)) == {"clip": "worse"}
    assert verdicts(runner.compare(a, others)) == {"clip": "no clear difference"}
    assert not runner.compare(a, others).contrasts[0].paired


@pytest.mark.parametrize("grouping", [lambda n: {"group": str(n // 50)}, lambda n: {"metadata": {"place": n // 50}}])
def test_prompts_and_places_are_the_units(tmp_path, grouping):
    rows, changes = list(map(grouping, range(200))), normal(3, 4).repeat(50)
    runs = [make_run(tmp_path / f"{n}", rows=rows, clip=PROMPTS + n * changes) for n in (0, 1)]
    found = runner.compare(*runs).contrasts[0].metrics["clip"]
    assert (found.groups, found.verdict) == (4, "no clear difference")


def test_other_protocols_are_refused_until_each_change_is_declared(cli, a, tmp_path):
    other = make_run(tmp_path / "c", sampler={"steps": 4, "guidance": 7}, clip=PROMPTS)
    refusal = cli("compare", a, other, expect=3).stderr
    assert "sampler.steps: 20 and 4" in refusal and "sampler.guidance: 4.5 and 7" in refusal
    assert "--vary steps,guidance" in refusal
    with pytest.raises(IntegrityError, match="guidance"):
        runner.compare(a, other, vary="steps")
    with pytest.raises(InputError, match="Did you mean steps"):
        runner.compare(a, other, vary="step")
    varied = cli.json("compare", a, other, "--vary=steps", "--vary=guidance")["varied"]
    assert varied == {"sampler.steps": [20, 4], "sampler.guidance": [4.5, 7]}


@pytest.mark.parametrize("field", ["reference.digest", "metrics.clip.definition", "samples.count", "samples.seed"])
def test_what_measures_must_be_the_same(a, b, field):
    edit(b, f"protocol.{field}", "other")
    with pytest.raises(IntegrityError, match=field):
        runner.compare(a, b, vary="steps,model,sampler")


def test_more_steps_of_one_clock_do_not_hide_another_clock(tmp_path):
    base, more, other = (
        make_run(tmp_path / f"{clock}{n}", sampler={"steps": n, "clock": time_grid(clock, n)}, clip=PROMPTS)
        for clock, n in (("uniform", 4), ("uniform", 8), ("late_p_2", 8))
    )
    assert runner.compare(base, more, vary="steps").varied == {"sampler.steps": [4, 8]}
    with pytest.raises(IntegrityError, match="clock: uniform and late_p_2"):
        runner.compare(base, other, vary="steps")
    assert runner.compare(more, other, vary="clock").varied == {"sampler.clock": ["uniform", "late_p_2"]}


def test_devices_versions_drops_and_identical_images_are_noted(a, b):
    edit(b, "provenance.device", "H100")
    edit(b, "provenance.stages.generate.versions.torch", "3")
    edit(b, "counts.dropped", [{"id": "lost", "reason": "NaN"}])
    for run in (a, b):
        edit(run, "subject.images.digest", "same")
    notes = " ".join(runner.compare(a, b).notes)
    for expected in ("device (cpu and H100)", "torch (2 and 3)", "different models, but gave identical images", "lost"):
        assert expected in notes
    assert runner.compare(a, a).notes == []


@pytest.mark.parametrize(
    ("gates", "code", "said"),
    [
        ("clip", 1, "Worse by more"),
        ("clip:0.1", 1, "Worse by more"),
        ("clip:0.6", 0, "No regression"),
        ("lpips:0.001", 0, "No regression"),
        ("ssim", 0, "No regression"),
        ("ssim:0.01", 2, "It needs about"),
        ("ssim:0.01,clip", 1, "Worse by more"),
    ],
)
def test_the_gate_decides_and_says_what_it_could_detect(a, b, gates, code, said):
    comparison = runner.compare(a, b, fail_if_worse=gates)
    messages = [gate.message for gate in comparison.contrasts[0].gates.values()]
    assert comparison.exit_code == code and said in messages[-1]
    assert all("200 samples can detect a regression of" in message for message in messages)


def test_more_gates_and_more_runs_widen_each_interval(a, b):
    found = [
        runner.compare(a, *others, fail_if_worse=gates).contrasts[0].gates["ssim"].detectable
        for others, gates in (([b], "ssim"), ([b], "ssim,clip"), ([b, b], "ssim,clip"))
    ]
    assert found[0] < found[1] < found[2]


def test_a_metric_without_an_interval_never_passes(cli, a, b, tmp_path):
    assert "no interval" in cli("compare", a, b, "--fail-if-worse=is", expect=2).stderr
    few = make_run(tmp_path / "few", fid={"value": 9, "details": {"extrapolated": None}})
    assert "4,098 samples" in cli("compare", few, few, "--fail-if-worse=fid", "--json", expect=2).stderr


@pytest.mark.parametrize("gate", ["vqa", "lpips", "clip:-1", "clip:nan", "clip:", "clip:5%", "", "clip:1,clip:2"])
def test_a_wrong_gate_is_an_error(a, tmp_path, gate):
    with pytest.raises(InputError):
        runner.compare(a, make_run(tmp_path / "c", clip=PROMPTS), fail_if_worse=gate)


def rewrite_rows(change):
    return lambda run: (run / "samples.jsonl").write_text(change((run / "samples.jsonl").read_text()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run: (run / "metrics.json").unlink(), "has not finished"),
        (lambda run: [(run / name).unlink() for name in ("metrics.json", "plan.json")], "not a run folder"),
        (lambda run: (run / "metrics.json").write_text('{"fid": 3}'), "not a result"),
        (lambda run: edit(run, "format", 2), "newer runner"),
        (lambda run: edit(run, "metrics.clip.value", float("nan")), "not a finite"),
        (lambda run: edit(run, "provenance.stages", ["generate"]), "damaged"),
        (lambda run: edit(run, "protocol.samples", 5), "damaged"),
        (lambda run: (run / "samples.jsonl").unlink(), "cannot be read"),
        (rewrite_rows(lambda text: text[:-20]), "cannot be read"),
        (rewrite_rows(lambda text: "\n".join(text.splitlines()[:100])), "100 samples"),
        (rewrite_rows(lambda text: text.replace('"00001"', '"00000"')), "twice"),
        (rewrite_rows(lambda text: text.replace('"clip": ', '"clip": "high", "x": ')), "valid number"),
        (rewrite_rows(lambda text: text.replace('"clip": ', '"clip": null, "x": ', 1)), "199 samples"),
        (rewrite_rows(lambda text: "[1]\n"), "cannot be read"),
    ],
)
def test_an_unfinished_foreign_or_damaged_folder_is_an_error(a, b, damage, cause):
    damage(b)
    with pytest.raises(InputError, match=cause):
        runner.compare(a, b, fail_if_worse="ssim")


def test_a_baseline_compares_as_its_run_and_is_replaced_only_when_asked(cli, a, b, tmp_path):
    file = tmp_path / "baseline.json"
    cli("baseline", a)
    assert (
        runner.compare(file, b, fail_if_worse="clip").contrasts == runner.compare(a, b, fail_if_worse="clip").contrasts
    )
    assert file.stat().st_size < (a / "samples.jsonl").stat().st_size / 2
    assert "--update" in cli("baseline", b, expect=2).stderr
    cli("baseline", b, "--update")
    assert runner.compare(file, b).contrasts[0].metrics["clip"].ci95 == (0, 0)
    with pytest.raises(InputError, match="not a baseline"):
        runner.save_baseline(a, b / "metrics.json", update=True)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"baseline_format": 2}))
    with pytest.raises(InputError, match="newer runner"):
        runner.compare(file, b)


@pytest.mark.parametrize("field", ["protocol.sampler.steps", "provenance.device", "provenance.stages.generate.lock"])
def test_a_baseline_goes_stale_with_the_protocol_lock_or_device(a, b, tmp_path, field):
    file = runner.save_baseline(a, tmp_path / "baseline.json")
    runner.check_baseline(b, file)
    edit(b, field, "new")
    with pytest.raises(IntegrityError, match=field.rpartition(".")[2]):
        runner.check_baseline(b, file)


def test_a_failed_gate_still_writes_every_format_and_overwrites_nothing(cli, a, b, tmp_path):
    gates = "--fail-if-worse=clip,lpips,is"
    printed = cli("compare", a, b, gates, "--format=junit", "--output=out", expect=1).stdout
    assert printed == (tmp_path / "out/junit.xml").read_text()
    root = ElementTree.fromstring(printed)
    cases = {case.get("name"): case[0].tag for case in root.iter("testcase")}
    assert cases == {"clip": "failure", "lpips": "system-out", "ssim": "skipped", "is": "error"}
    assert [root.get(total) for total in ("tests", "failures", "errors")] == ["4", "1", "1"]
    assert (tmp_path / "out/summary.md").read_text().startswith("## Gate failed")
    assert json.loads((tmp_path / "out/comparison.json").read_text())["gate"] == "failed"
    for output, overwrite in ((tmp_path / "out", False), (a, True)):
        with pytest.raises(InputError):
            runner.compare(a, b, output=output, overwrite=overwrite)
    assert printed == (tmp_path / "out/junit.xml").read_text()
    runner.compare(a, b, output=tmp_path / "out", overwrite=True)
    assert "failure " not in (tmp_path / "out/junit.xml").read_text()


def rendered_tokens(markdown):
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    assert not any(block.type in ("html_block", "code_block", "fence") for block in blocks)
    return [token for block in blocks for token in block.children or ()]


def test_users_text_stays_text_in_every_format(cli, a, tmp_path):
    name = HOSTILE.replace("/", "")
    other = make_run(tmp_path / name, sampler={"negative_prompt": HOSTILE}, clip=PROMPTS - 1 + NOISE)
    edit(other, "counts.dropped", [{"id": HOSTILE, "reason": HOSTILE}])
    done = cli("compare", a, other, "--vary=negative-prompt", "--fail-if-worse=clip", "--output=out", expect=1)
    for printed in (done.stdout, done.stderr, cli("compare", a, other, expect=3).stderr):
        assert "\x1b" not in printed and "\n::" not in printed and "\n=" not in printed
    tokens = rendered_tokens((tmp_path / "out/summary.md").read_text())
    assert {token.type for token in tokens} == {"text"}
    assert one_line(name) in [token.content for token in tokens]
    assert ElementTree.parse(tmp_path / "out/junit.xml").find(".//testcase").get("classname") == one_line(name)


@pytest.mark.parametrize("text", ["a|b", "a\\|b", "a\\", "~~a~~", "![a](b)", "<!--", "&lt;", "_a_", "www.a.b @c $d$"])
def test_a_markdown_cell_renders_as_what_was_put_in(text):
    tokens = rendered_tokens("\n".join(markdown_table(["head", "next"], [[text, "end"]])))
    assert [token.content for token in tokens] == ["head", "next", text, "end"]
