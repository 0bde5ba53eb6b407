"""Publishing a FlowSat checkpoint, with a model card whose figures were measured on that very file."""

from contextlib import closing
from pathlib import Path
from typing import Any

from runner.assets import Asset
from runner.assets.sources import checkpoint_from_text, network_errors, source_from_text
from runner.catalog import validated
from runner.catalog.models import AssetSource
from runner.contract.errors import InputError, IntegrityError
from runner.contract.files import write_whole
from runner.contract.messages import Request
from runner.options import Setup, refuse_unknown, take
from runner.results import Evaluation, read_evaluation
from runner.session import Session, mounted
from runner.store import Store
from runner.text import markdown_table, markdown_text


def publish(
    checkpoint: str,
    repo_id: str,
    *,
    result: Path | None = None,
    pretrained_sana: str | None = None,
    card_out: Path = Path("MODEL_CARD.md"),
    private: bool = False,
    dry_run: bool = False,
    **options: Any,
) -> dict[str, Any]:
    setup = take(Setup, options)
    refuse_unknown(options)
    target = validated(AssetSource, {"hub": repo_id}, "--repo-id")
    if setup.offline and not dry_run:
        raise InputError("--offline allows no upload.", "Add --dry-run, or leave it out.")
    evaluation = read_evaluation(result) if result else None
    sources = {"checkpoint": checkpoint_from_text(checkpoint)}
    sources |= {"base": source_from_text(pretrained_sana, "--pretrained_sana")} if pretrained_sana else {}
    with closing(Store()) as store:
        session = Session(store, setup, sources)
        weights = session.assets.require(["checkpoint"])["checkpoint"]
        if evaluation and evaluation.subject.get("model", {}).get("digest") != weights.digest:
            raise IntegrityError(
                f"The result in {result} was not measured on this checkpoint.", "Run the fmow task on it first."
            )
        facts = _inspect(session, weights, "base" if pretrained_sana else "sana-config")
        name = "model.safetensors" if next(iter(weights.files)).endswith(".safetensors") else "model_0.pt"
        facts |= {"file": name, "bytes": weights.file.stat().st_size, "sha256": weights.digest}
        card = model_card(repo_id, facts, evaluation)
        if card_out.exists() and card_out.read_bytes() != card.encode():
            raise InputError(f"{card_out} exists, with other text.", "Remove it, or give --card-out another name.")
        write_whole(card_out, card)
        commit = None if dry_run else _upload(target, {"README.md": card_out, name: weights.file}, private)
    return facts | {"card": str(card_out), "commit": commit}


def _inspect(session: Session, weights: Asset, base: str) -> dict[str, Any]:
    environment = session.environment("generator")
    assets = {"model": weights, "base": session.provide([base], [environment])[base]}
    with session.worker(environment, session.store.hold("scores", f"publish-{weights.digest[:12]}"), assets) as worker:
        return worker.ask(Request(entry="tasks.generators.flowsat_model", assets=mounted(assets))).outputs


def _upload(target: AssetSource, files: dict[str, Path], private: bool) -> str:
    """One commit, so that the card is never there without its weights."""
    from huggingface_hub import CommitOperationAdd, HfApi

    with network_errors(target, "The upload failed", "Check the network, and that `hf auth login` may write there."):
        api, repository = HfApi(), str(target.hub)
        api.create_repo(repository, private=private, exist_ok=True)
        if private and not api.repo_info(repository).private:
            raise InputError(f"{repository} exists and is public.", "Make it private first, or leave out --private.")
        additions = [CommitOperationAdd(name, path) for name, path in files.items()]
        return api.create_commit(repository, additions, commit_message="Add the checkpoint and its card").oid


def model_card(repo_id: str, facts: dict[str, Any], evaluation: Evaluation | None) -> str:
    lines = [
        "---",
        "pipeline_tag: text-to-image",
        "tags: [flowsat, satellite]",
        "---",
        "",
        f"# {markdown_text(repo_id)}",
        "",
    ]
    lines += ["A FlowSat checkpoint: SANA's transformer with a metadata encoder, without the VAE or text encoder.", ""]
    lines += markdown_table(["Fact", "Value"], [[key.replace("_", " "), value] for key, value in facts.items()])
    lines += ["", "## Evaluation", ""]
    if evaluation is None:
        return "\n".join([*lines, "No measurements were supplied.", ""])
    rows = [
        [name, f"{m.value:.4g}", f"{m.ci95[0]:.4g} to {m.ci95[1]:.4g}" if m.ci95 else "", m.count, m.summary]
        for name, m in evaluation.metrics.items()
    ]
    lines += markdown_table(["Metric", "Value", "95% interval", "Samples", "Definition"], rows)
    settings = ", ".join(
        f"{key} {value}" for key, value in evaluation.protocol["sampler"].items() if len(str(value)) < 20
    )
    lines += ["", markdown_text(f"Task {evaluation.task}, protocol {evaluation.protocol_hash[:12]}: {settings}."), ""]
    return "\n".join([*lines, *(f"- {markdown_text(warning)}" for warning in evaluation.warnings), ""])
