"""`runner score`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from runner.cli.display import show_evaluation
from runner.cli.flags import AsJson, with_flags
from runner.options import Scoring, Setup, Spreading


@with_flags(Scoring, Setup, Spreading)
def score(
    generated: Annotated[Path, typer.Argument(help="A folder, archive, array, statistics file or run folder.")],
    reference: Annotated[Path | None, typer.Argument(help="The same kinds.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A prompt file, or a folder of .txt files.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write the result files here.")] = None,
    save_stats: Annotated[Path | None, typer.Option(metavar="FILE", help="Save GENERATED's statistics (.npz).")] = None,
    add: Annotated[
        bool, typer.Option("--add", help="Add the metrics to the run GENERATED, or to --output's result.")
    ] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Score images that exist."""
    from runner import scoring

    evaluation = scoring.score(
        generated, reference, prompts=prompts, output=output, save_stats=save_stats, add=add, **options
    )
    show_evaluation(evaluation, as_json=as_json)
    if save_stats and not as_json:
        print(f"Statistics of {evaluation.counts.scored:,} images are in {save_stats}")
