"""`runner.score`: metrics for images that exist."""

import shutil
import uuid
from contextlib import closing
from pathlib import Path
from typing import Any

from runner.backends.code import host_digest
from runner.contract.errors import InputError
from runner.contract.files import atomic
from runner.contract.stages import STATISTICS_NAME
from runner.digests import digest_json
from runner.options import Scoring, Setup, Spreading, refuse_unknown, take
from runner.report import add_report
from runner.results import Evaluation
from runner.results.folder import Plan, RunFolder
from runner.scoring.scorer import Scorer
from runner.scoring.selection import Selection, default_metrics, parse_metrics
from runner.session import Session
from runner.sets import open_set
from runner.sets.matching import with_prompts
from runner.sets.model import ImageSet, Statistics
from runner.sets.runs import REFERENCE_NAME, is_run_folder, list_own_reference
from runner.store import Store
from runner.store.seals import is_intact, seal


def score(
    generated: str | Path,
    reference: str | Path | None = None,
    *,
    prompts: str | Path | None = None,
    output: str | Path | None = None,
    save_stats: str | Path | None = None,
    add: bool = False,
    **options: Any,
) -> Evaluation:
    """Score a set of images, alone or against a reference set or statistics file.

    Every option of `runner score` is a keyword, with `_` for `-`. Failures raise `runner.RunnerError`.
    """
    setup, scoring, spreading = take(Setup, options), take(Scoring, options), take(Spreading, options)
    refuse_unknown(options)
    if add:
        from runner.scoring.adding import add_metrics

        return add_metrics(generated, reference, prompts, output, save_stats, setup, spreading, scoring)
    named = parse_metrics(scoring.metrics)
    statistics_file = Path(save_stats).expanduser() if save_stats else None
    if statistics_file and (statistics_file.exists() or statistics_file.suffix != ".npz"):
        raise InputError(f"{statistics_file} exists, or does not end in .npz.", "Give --save-stats a new .npz name.")
    if prompts and not Path(prompts).expanduser().exists():
        raise InputError(f"--prompts {prompts} does not exist.", "Check the path.")
    if output:
        RunFolder(Path(output)).check({})
    with closing(Store()) as store:
        session = Session(store, setup, spreading=spreading)
        ours = open_set(store, Path(generated))
        theirs = open_set(store, Path(reference)) if reference else None
        selection = Selection(named or default_metrics(ours, theirs, bool(prompts), bool(save_stats)), scoring)
        if theirs is None and statistics_file:
            selection = selection.for_statistics()
        elif statistics_file:
            selection = selection.with_statistics()
        elif theirs is None and selection.needs_reference and _has_own_reference(ours):
            theirs = list_own_reference(store, ours.path)
        if isinstance(ours, ImageSet) and (prompts or selection.needs_prompts):
            ours = with_prompts(ours, Path(prompts).expanduser() if prompts else None)
        scorer = Scorer(session, selection)
        scorer.check(ours, theirs, both_ways=True)
        scorer.check_gpu_memory()
        session.provide(selection.asset_names, [scorer.environment])
        ours, theirs = scorer.with_rasters_prepared(ours), theirs and scorer.with_rasters_prepared(theirs)
        kept = _score_once(scorer, ours, theirs, RunFolder(Path(output)) if output else None)
        if statistics_file:
            with atomic(statistics_file) as partial:
                shutil.copyfile(kept.stage("score") / STATISTICS_NAME, partial)
        return kept.result()


def _has_own_reference(images: ImageSet | Statistics) -> bool:
    return is_run_folder(images.path) and (images.path / REFERENCE_NAME).is_dir()


def _score_once(
    scorer: Scorer,
    ours: ImageSet | Statistics,
    theirs: ImageSet | Statistics | None,
    output: RunFolder | None,
) -> RunFolder:
    """Results are kept in the store by content, so an unchanged repeat starts no stage."""
    session = scorer.session
    sets = {"generated": ours.identity, "reference": theirs and theirs.identity}
    guards = {"max_blank": scorer.options.max_blank, "max_dropped": scorer.options.max_dropped}
    plan: Plan = {"settings": {"task": "score"} | sets, "scoring": scorer.plan() | guards | {"host": host_digest()}}
    if output:
        output.check(plan)
    name = uuid.uuid4().hex if session.setup.no_cache else digest_json(plan)[:32]
    stored = RunFolder(session.store.hold("scores", name))
    with session.store.exclusive(f"score-{name}"):
        if not is_intact(session.store, stored.path) and not (output and output.is_finished):
            from runner.scoring.summary import summarise

            stored.restart(plan)
            scored = scorer.measure(ours, theirs, stored.stage("score"))
            stored.finish(*summarise(scorer, scored, ours, theirs))
            seal(session.store, stored.path)
    if output is None:
        return stored
    with output.claim(plan):
        if not output.is_finished:
            output.copy_from(stored)
        add_report(output.path, ours)
    return output
