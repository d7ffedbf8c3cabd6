"""Define the `fedledger prune` command."""

from typing import TYPE_CHECKING

import click

from fedledger.cli.options import COUNT, UINT32, json_option
from fedledger.cli.signing import add_signing_options, print_proposal, reason_option

if TYPE_CHECKING:
    from fedledger import Federation


@click.command("prune")
@click.option("--through", type=UINT32, required=True, metavar="ROUND", help="The last round to prune.")
@click.option("--superseded", is_flag=True, help="Also delete the models that the head does not descend from.")
@click.option(
    "--keep-every",
    type=COUNT,
    default=1,
    metavar="N",
    help="Also delete the head's earlier models, except those of every Nth round.",
)
@reason_option
@json_option
@add_signing_options
def command(
    federation: Federation, through: int, superseded: bool, keep_every: int, reason: str, as_json: bool
) -> None:
    """Propose to delete the update tensors of final rounds, and optionally their models.

    Signed envelopes stay, as do the head, the latest releasable model and the base of each unpruned round. Pruned
    rounds can no longer be recomputed, traced or replayed, and a pruned model cannot be exported or rolled back to.
    The vote that executes the proposal deletes the files. If it cannot, the next command of any member does.
    """
    proposal = federation.council.prune(through, reason=reason, superseded=superseded, keep_every=keep_every)
    print_proposal(proposal, as_json)
