"""Define the options with which a command reads a labeled table as a validation set."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from fedledger import Federation
    from fedledger.models.learner import RegressionLoss
    from fedledger.simulation.scoring import ValidationReader

_READER_OPTIONS = (
    click.option(
        "--predict", metavar="MODULE:FUNCTION", help="For your own model: function(weights, features) -> logits."
    ),
    click.option("--label", metavar="COL", help="The column of true labels.  [default: as in `run`]"),
    click.option("--drop", multiple=True, metavar="COL", help="With --predict: a column that is not a feature."),
    click.option("--regression", is_flag=True, help="With --predict: the label is a number, not a class."),
    click.option("--no-header", is_flag=True, help="The files have no header: columns are named 1, 2, ..."),
)


def add_reader_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --predict, --label, --drop, --regression and --no-header."""
    for option in reversed(_READER_OPTIONS):
        command = option(command)
    return command


def build_validation_reader(
    federation: Federation,
    round_number: int | None,
    predict: str | None,
    label: str | None,
    drop: tuple[str, ...],
    regression: bool,
    regression_loss: RegressionLoss = "error_variance",
) -> ValidationReader:
    """Return the reader that the options select: the function `predict`, or else the model of `round_number`.

    `regression_loss` applies to that model only. A function is always measured by its mean squared error.
    """
    from fedledger.simulation.scoring import build_checkpoint_reader, build_function_reader

    if predict and not label:
        raise click.UsageError("With --predict, name the column of true labels with --label.")
    if not predict and (drop or regression):
        raise click.UsageError("--drop and --regression go with --predict. A model from `run` stores its columns.")
    if predict and label:
        return build_function_reader(predict, label, drop, regression)
    return build_checkpoint_reader(federation, round_number, label, regression_loss)
