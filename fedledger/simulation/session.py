"""Create the simulation for a federation's first or next run, and disable screening for `run --no-screening`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fedledger import Federation
from fedledger.extras import require_extra
from fedledger.models import registry
from fedledger.models.learner import Learner
from fedledger.models.mlp import MLP
from fedledger.models.run_config import RUN_CONFIG_ATTACHMENT, RUN_CONFIG_VERSION, RunConfig, build_resume_error
from fedledger.simulation.attacks import Adversary, LabeledTable
from fedledger.simulation.partition import format_client_name, partition_dataset
from fedledger.simulation.runner import Simulation
from fedledger.tables.dataset import Dataset, Recipe, prepare_dataset
from fedledger.tables.preprocessing import Preprocessing
from fedledger.tables.rows import Rows
from fedledger.tables.table import Table, fold_text
from fl_core.model.codecs import PLAIN_CODEC
from ledger.errors import FedLedgerError

if TYPE_CHECKING:
    from fedledger.simulation.network import NetworkSimulator
    from fedledger.simulation.privacy import DpSgdTrainer

DEFAULT_CLIENT_COUNT = 10
DEFAULT_SKEW = 0.5

# Stored on the ledger as proposal reasons, so the text must not change.
_DISABLE_REASON = "run --no-screening begins"
_RESTORE_REASON = "run --no-screening has ended"


def check_can_disable_screening(federation: Federation) -> None:
    """Raise FedLedgerError if disabling screening requires the votes of several members."""
    if federation.policy.screening and federation.status().quorum > 1:
        raise FedLedgerError(
            "--no-screening changes the policy, which takes the votes of several members here. "
            "Propose a policy with screening off with `fedledger policy set`, or deploy with --quorum 1."
        )


@contextmanager
def override_screening(federation: Federation, off: bool) -> Iterator[None]:
    """Disable screening inside the block if `off` is true. Both policy changes are recorded on the ledger."""
    _restore_screening(federation)
    should_disable = off and federation.policy.screening
    if should_disable:
        federation.set_policy(replace(federation.policy, screening=False), reason=_DISABLE_REASON)
    try:
        yield
    finally:
        if should_disable:
            _restore_screening(federation)


def _restore_screening(federation: Federation) -> None:
    """Re-enable screening if a run disabled it, even one that was killed. A later policy change is kept."""
    if federation.policy.screening:
        return
    changes = federation.proposals.list_policy_changes()
    if changes and changes[-1].reason == _DISABLE_REASON:
        federation.set_policy(replace(federation.policy, screening=True), reason=_RESTORE_REASON)


@dataclass(frozen=True)
class RunOptions:
    """Hold the options of `run`, matched by field name. None selects the first run's value, or else the default."""

    rounds: int
    model: str | None = None
    clients: int | None = None
    skew: float | None = None
    seed: int | None = None
    attacks: tuple[str, ...] = ()
    epsilon: float | None = None
    network: str | None = None
    codec: str | None = None


def create_simulation(
    federation: Federation, table: Table, recipe: Recipe, options: RunOptions
) -> tuple[Simulation, Dataset]:
    """Create the simulation and its dataset. Write checkpoint 0 if there is none, after all checks have passed."""
    _check_options(recipe, options)
    is_first_run = not federation.initialised
    if is_first_run:
        config, dataset = _prepare_first_run(table, recipe, options)
    else:
        config, dataset = _prepare_resumed_run(federation, table, recipe, options)
    seed = config.recipe.seed if options.seed is None else options.seed
    clients = _partition_clients(federation, dataset, config, options)
    adversary = Adversary(
        options.attacks, list(clients), config.problem, seed, LabeledTable(table, dataset.encoder.target)
    )
    network = _create_network(options, list(clients), seed)
    if is_first_run:
        learner = registry.build_learner(config.model, config.problem, dataset.reference, seed)
    else:
        learner = registry.restore_learner(config.model, config.problem, federation.attachment)
    privacy = _create_dp_trainer(learner, options)
    simulation = Simulation(
        federation,
        learner,
        clients,
        dataset.test,
        dataset.validation,
        config.problem,
        seed=seed,
        adversary=adversary,
        network=network,
        codec=options.codec or PLAIN_CODEC,
        privacy=privacy,
        unit=dataset.encoder.target.deviation,
        table=table,
    )
    simulation.enroll_clients()  # before checkpoint 0, so that an invalid name or a full quota leaves none
    if is_first_run:
        preprocessing = Preprocessing(dataset.encoder, recipe.window, recipe.stream_columns)
        attachments = {RUN_CONFIG_ATTACHMENT: config.to_json(), **preprocessing.attachments(), **learner.attachments()}
        federation.initialise(learner.initial_weights(seed), attachments=attachments)
    return simulation, dataset


def _check_options(recipe: Recipe, options: RunOptions) -> None:
    if recipe.client_column and recipe.client_per_file:
        raise FedLedgerError("Give --client-column or --client-per-file, not both.")
    if (recipe.client_column or recipe.client_per_file) and (options.clients or options.skew):
        raise FedLedgerError("The table already assigns each row to a client. Leave out --clients and --skew.")


def _prepare_first_run(table: Table, recipe: Recipe, options: RunOptions) -> tuple[RunConfig, Dataset]:
    model = options.model or registry.MLP_NAME
    recipe = replace(recipe, seed=options.seed or 0, reference_share=registry.get_reference_share(model))
    dataset = prepare_dataset(table, recipe)
    founders = options.clients or DEFAULT_CLIENT_COUNT
    skew = str(options.skew or DEFAULT_SKEW)
    private = bool(options.epsilon)
    config = RunConfig(RUN_CONFIG_VERSION, model, dataset.task_spec, recipe, dataset.digest, founders, skew, private)
    return config, dataset


def _prepare_resumed_run(
    federation: Federation, table: Table, recipe: Recipe, options: RunOptions
) -> tuple[RunConfig, Dataset]:
    """Reuse the first run's split for any seed, so that no test row is ever used for training."""
    config = RunConfig.from_checkpoint(federation)
    skew = options.skew or float(config.skew)
    config.check_resumable(options.model or config.model, recipe, skew, bool(options.epsilon))
    dataset = prepare_dataset(table, replace(config.recipe, drop=recipe.drop, keep=recipe.keep))
    if dataset.digest != config.data:
        columns = Preprocessing.restore(federation.attachment).encoder.columns
        differing = sorted(set(map(str.casefold, columns)) ^ set(map(str.casefold, dataset.encoder.columns)))
        raise build_resume_error(
            f"began with other columns (only one run uses '{differing[0]}')"
            if differing
            else "began with other rows, or with these in another order"
        )
    return config, dataset


def _partition_clients(
    federation: Federation, dataset: Dataset, config: RunConfig, options: RunOptions
) -> dict[str, Rows]:
    enrolled = {client.name for client in federation.clients()}
    client_count = options.clients or config.founders
    while not options.clients and format_client_name(client_count + 1) in enrolled:
        client_count += 1
    partitions = partition_dataset(dataset, client_count, float(config.skew), config.recipe.seed, config.founders)
    # Match names case-insensitively, so that a change of case does not create a client with a new reputation.
    names_by_folded = {fold_text(name): name for name in sorted(enrolled)} if config.recipe.client_column else {}
    return {
        name if name in enrolled else names_by_folded.get(fold_text(name), name): rows
        for name, rows in partitions.items()
    }


def _create_network(options: RunOptions, names: list[str], seed: int) -> NetworkSimulator | None:
    if options.network is None:
        return None
    from fedledger.simulation.network import open_network

    return open_network(options.network, names, seed)


def _create_dp_trainer(learner: Learner, options: RunOptions) -> DpSgdTrainer | None:
    if options.epsilon is None:
        return None
    if not isinstance(learner, MLP):
        raise FedLedgerError("--epsilon works with --model mlp only. Leave one of them out.")
    with require_extra("privacy"):
        from fedledger.simulation.privacy import DpSgdTrainer
    return DpSgdTrainer(learner, options.epsilon, options.rounds)
