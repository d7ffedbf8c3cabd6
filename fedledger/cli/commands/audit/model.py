"""Define the `fedledger audit model` command."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import INPUT_FILE, NAME, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line, print_table
from fedledger.cli.training import print_dataset_usage
from fedledger.cli.verdicts import (
    bundle_option,
    format_counts,
    print_list,
    print_releasability,
    print_verdict_details,
    trust_option,
)
from fedledger.formatting import format_ranges

if TYPE_CHECKING:
    from fedledger.auditing.model_verification import ClientContribution
    from fedledger.auditing.provenance import Provenance

_POSITION_LABELS = {"head": "the head", "ancestor": "an ancestor of the head", "superseded": "superseded"}


@click.command("model")
@click.argument("file", type=INPUT_FILE)
@click.option("--client", type=NAME, metavar="NAME", help="Report whether this client's updates are in the model.")
@click.option(
    "--dataset",
    metavar="DIGEST",
    help="Report whether this data set is in the model. Give its digest, or the path of its file or directory.",
)
@bundle_option
@trust_option
@home_option
@json_option
def command(
    file: Path,
    client: str | None,
    dataset: str | None,
    bundle: Path | None,
    trust: tuple[str, ...],
    home: Path,
    as_json: bool,
) -> None:
    """Find a model FILE (safetensors, or a weights-only .pt) in the history, and audit its ancestry.

    The exit status is 1 if it is not a checkpoint, or if its ancestry has a finding, a dispute or a repudiation. A
    pending or superseded model is reported as not releasable; use `fedledger model verify` to fail on those too.
    """
    from fedledger.auditing import audit_model

    if dataset and Path(dataset).exists():
        from fedledger import compute_dataset_digest

        dataset = compute_dataset_digest(dataset)
    audit = audit_model(bundle or open_federation(home), file, client=client, dataset=dataset, trust=trust)
    if as_json:
        print_json(audit)
    elif audit.checkpoint is None:
        print_line(f"The model {audit.model} is not a checkpoint of federation {audit.verdict.rests_on.federation}.")
        print_line("Any change to a weight, a name or a dtype changes the digest.")
        print_list("Findings", audit.verdict.findings)
    else:
        _print_checkpoint(audit.checkpoint, audit.same_model)
        if audit.client:
            lineage = audit.checkpoint.lineage
            print_line(_format_contribution(audit.client))
            if audit.client.included and any(
                ancestor.rule.startswith(("multi-krum", "krum", "bulyan", "custom")) for ancestor in lineage
            ):
                print_line("Krum, Bulyan or a custom rule may have dropped some: see `fedledger audit client`.")
        if audit.dataset:
            print_dataset_usage(audit.dataset)
        _print_provenance_tables(audit.checkpoint)
        print_verdict_details(audit.verdict)
        print_line()
        print_line(
            f"The audit of its ancestry {'passed' if audit.verdict.ok else 'FAILED'} ({format_counts(audit.verdict)})."
        )
        print_releasability(audit.releasability, audit_ran=True)
    raise SystemExit(0 if audit.ok else 1)


def _print_checkpoint(provenance: Provenance, same_model: list[int]) -> None:
    position = _POSITION_LABELS[provenance.place]
    print_line(f"This is the model of round {provenance.round}: {provenance.standing}, and {position}.")
    print_line(f"Digest: {provenance.model}")
    if same_model:
        print_line(f"Rounds with the same weights: {format_ranges(same_model)}")
    if provenance.doubtful:
        print_line(f"Disputed or repudiated rounds in its ancestry: {format_ranges(provenance.doubtful)}")
    for ancestor in provenance.lineage:
        if recovery := ancestor.recovery:
            print_line(
                f"Round {ancestor.round} is an {recovery.exactness} recovery without {', '.join(recovery.removed)}."
            )


def _format_contribution(contribution: ClientContribution) -> str:
    if contribution.approximate and not contribution.included:
        return (
            f"The removal of {contribution.name} is approximate: its updates were excluded, but the remaining ones "
            f"were trained from models that {contribution.name} had influenced."
        )
    if contribution.included is None:
        return (
            f"No update of {contribution.name} is recorded in the model, "
            "but an ancestor is an external model and may contain one."
        )
    if contribution.included:
        return f"The updates of {contribution.name} are in it, from rounds {format_ranges(contribution.rounds)}."
    return f"No update of {contribution.name} is in it."


def _print_provenance_tables(provenance: Provenance) -> None:
    print_line()
    print_table(
        ["Contributor", "Sponsor", "Status now", "Rounds"],
        [
            (client.name, client.sponsor, client.status, format_ranges(client.rounds))
            for client in provenance.contributors
        ],
    )
    rounds_by_attributes = defaultdict(list)
    for ancestor in provenance.lineage:
        rounds_by_attributes[
            ancestor.rule, ancestor.standing, ", ".join(ancestor.approved_by), ", ".join(ancestor.disputed_by)
        ].append(ancestor.round)
    print_line()
    print_table(
        ["Ancestors", "Rule", "Standing", "Approved by", "Disputed by"],
        [(format_ranges(rounds), *attributes) for attributes, rounds in rounds_by_attributes.items()],
    )
    if provenance.decisions:
        print_line()
        print_table(
            ["Decision", "Approved by", "Reason"],
            [
                ("; ".join(decision.actions), ", ".join(decision.approved_by), decision.reason)
                for decision in provenance.decisions
            ],
        )
    print_line()
