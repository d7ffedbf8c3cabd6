"""The checks of a checkpoint that no training round produced: the initial model, a recovery, or an adopted model."""

from collections.abc import Iterator
from contextlib import contextmanager

from fl_core.audit.history import ReplayedHistory, decode_policy
from fl_core.audit.rounds import capture_recompute_errors, check_attachments
from fl_core.audit.verdict import Finding, FindingCollector
from fl_core.forensics.recipes import compute_recovery
from fl_core.model import checkpoints, tensors
from fl_core.model.codecs import UpdateDecoder
from fl_core.model.lineage import RecoveryRecipe, load_round_recipe
from fl_core.model.model_storage import read_model_bytes
from ledger.errors import DecodeError, MissingEvidenceError, UnsupportedVersionError
from ledger.records.parts import ARCHITECTURE_RULE, Checkpoint
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore


def check_adoption(
    history: ReplayedHistory, evidence: EvidenceStore, number: int, record: int, with_updates: bool
) -> FindingCollector:
    """Check the checkpoint of round `number`, which the record numbered `record` committed.

    A recovery is recomputed if `with_updates` is true and none of its source rounds is pruned.
    """
    report = FindingCollector(number)
    state = history.get_state()
    checkpoint = checkpoints.get_checkpoint(state, number)
    with report.capture_errors("checkpoint", record), _report_unsupported_version(report):
        weights = checkpoints.load_model(evidence, checkpoint)
        if tensors.compute_model_digest(weights) != checkpoint.model:
            raise DecodeError(
                "The model is not stored in the canonical encoding, which gives equal weights equal digests."
            )
        if number == 0:
            return report
        own_attachments = {
            name: digest
            for name, digest in checkpoint.get_attachment_digests().items()
            if name in checkpoints.NON_INHERITED_ATTACHMENTS
        }
        is_recovery = checkpoints.RECOVERY_ATTACHMENT in own_attachments
        if checkpoint.rule == ARCHITECTURE_RULE:
            if own_attachments:
                raise DecodeError(f"A new architecture cannot have the attachment {min(own_attachments)!r}.")
        # A model that replaces a repudiated initial model has no valid parent to be compared with.
        elif is_recovery or checkpoint.parent != 0 or not checkpoints.is_initial_model_repudiated(state):
            parent = checkpoints.get_checkpoint(state, checkpoint.parent)
            check_attachments(parent, checkpoint, own_attachments, record, report)
            parent_model = UpdateDecoder(read_model_bytes(evidence, parent))
            checkpoints.check_inherited_tensors(parent_model.layout.validate_weights(weights), parent_model.weights)
        if not is_recovery:
            report.add_unchecked("adopted", "The members adopted this model from outside. Nothing can recompute it.")
            return report
        # Before the recipe is read, because a later recovery version may have another recipe format.
        version = decode_policy(state.rounds[number].terms).recovery_version
        recipe = load_round_recipe(state, evidence, number)
        assert recipe is not None
        _check_recipe_version(state, recipe, version, number)
        _check_sources(state, recipe, number)
        if not with_updates or any(state.rounds[source.round].pruned for source in recipe.sources):
            report.add_unchecked("recovery", "The recovered model needs update tensors that are left out or pruned.")
        else:
            _check_recovery(history, evidence, checkpoint, recipe, record, report)
    return report


@contextmanager
def _report_unsupported_version(report: FindingCollector) -> Iterator[None]:
    try:
        yield
    except UnsupportedVersionError as error:
        report.add_unchecked("version", str(error))


def _check_recipe_version(state: LedgerState, recipe: RecoveryRecipe, version: int, number: int) -> None:
    if recipe.version > version:
        raise DecodeError(f"The recovery's recipe has version {recipe.version}, and the policy allows {version}.")
    if recipe.target is not None and not (0 <= recipe.target < number and state.rounds[recipe.target].checkpoint):
        raise DecodeError(f"The recovery's recipe projects round {recipe.target}, which is not an earlier checkpoint.")


def _check_sources(state: LedgerState, recipe: RecoveryRecipe, number: int) -> None:
    for source in recipe.sources:
        round_ = state.rounds.get(source.round)
        if round_ is None or source.round > number or round_.kind != "round" or round_.checkpoint is None:
            raise DecodeError(
                f"The recovery's recipe names round {source.round}, which is not an earlier training round."
            )
        decode_policy(round_.terms)


def _check_recovery(
    history: ReplayedHistory,
    evidence: EvidenceStore,
    claimed: Checkpoint,
    recipe: RecoveryRecipe,
    record: int,
    report: FindingCollector,
) -> None:
    with capture_recompute_errors("recovery", record, report):
        try:
            rebuilt = compute_recovery(history.get_state(), evidence, history.get_decisions, claimed.parent, recipe)
        except MissingEvidenceError as error:  # a later vote may have pruned a source
            report.missing_tensors.append(Finding("evidence", str(error), report.round, record))
            if error.absent_digest:
                report.missing_digests[report.missing_tensors[-1]] = error.absent_digest
            report.source_rounds = [source.round for source in recipe.sources]
            return
        report.recomputed = True
        if rebuilt.checkpoint != claimed:
            report.add_finding("recovery", "Replaying the recipe gives a different checkpoint or `exact` flag.", record)
