"""Export of a model, with an in-toto statement of its provenance and optionally an ML-BOM and a model signature."""

from dataclasses import dataclass

from fedledger.auditing.bundles import validate_output_path
from fedledger.auditing.provenance import build_provenance
from fedledger.auditing.source import FederationHandle, read_trusted_source
from fedledger.extras import require_extra
from fedledger.governance.actor import list_local_members
from fedledger.interoperability.attestations import collect_attestations
from fedledger.interoperability.in_toto import write_statement
from fedledger.queries.rounds import read_quality
from fl_core.audit import ReplayedHistory
from fl_core.model.calibration import count_remaining_calibration_rounds
from fl_core.model.checkpoints import get_checkpoint
from fl_core.model.lineage import get_round_status
from fl_core.model.model_storage import read_model_bytes
from fl_core.model.pruned_models import require_stored_model
from fl_core.model.releasability import Releasability
from ledger.errors import FedLedgerError
from ledger.records.encoding import sha256
from ledger.storage.files import write_private_file
from ledger.storage.home import StrPath


@dataclass(frozen=True)
class ModelExportResult:
    """The result of `export_model`.

    `statement` and `public_key` are file paths, or None if the home has no member's key to sign with. `ml_bom`,
    `signature` and `signature_key` are file paths, or None unless requested. `attested_by` are the members whose signed
    approvals the statement carries.
    """

    round: int
    model: str
    standing: str
    place: str
    doubtful: list[int]
    file: str
    statement: str | None
    public_key: str | None
    approximate: bool
    releasability: Releasability
    attested_by: list[str]
    ml_bom: str | None
    signature: str | None
    signature_key: str | None


def export_model(
    federation: FederationHandle,
    file: StrPath,
    *,
    round: int | None = None,
    force: bool = False,
    ml_bom: bool = False,
    signature: bool = False,
) -> ModelExportResult:
    """Write the checkpoint of `round`, by default the head, as a safetensors file whose SHA-256 is its digest.

    `ml_bom` adds a CycloneDX ML-BOM, and `signature` an OpenSSF model signature. Both need the supply-chain extra.
    Unless `force` is set, raises `FedLedgerError` if the round or one of its ancestors is disputed or repudiated, or
    if a recovery's calibration rounds are incomplete.
    """
    path = validate_output_path(file)
    if ml_bom or signature:
        with require_extra("supply-chain"):
            from fedledger.interoperability.ml_bom import write_ml_bom
            from fedledger.interoperability.openssf import write_model_signature
    source = read_trusted_source(federation)
    history = ReplayedHistory.from_records(source.records)
    state = history.get_state()
    provenance = build_provenance(history, source.evidence, state.progress.head if round is None else round)
    require_stored_model(state, source.evidence, history.prune_orders, provenance.round)
    if not force and (remaining_count := count_remaining_calibration_rounds(state, source.evidence, provenance.round)):
        raise FedLedgerError(
            f"The model of round {provenance.round} is recovered, and needs {remaining_count} more calibration "
            "round(s). Run them, or export it as it is with --force."
        )
    if provenance.doubtful and not force:
        contested_round = provenance.doubtful[0]
        relation = (
            ""
            if contested_round == provenance.round
            else f", and the model of round {provenance.round} descends from it"
        )
        raise FedLedgerError(
            f"Round {contested_round} is {get_round_status(state.rounds[contested_round])}{relation}. "
            "`fedledger audit verify` shows what is wrong. "
            "Export an earlier model with --round, or this one with --force."
        )
    can_sign = signature or federation.actor.name is not None or list_local_members(federation.ledger, state)
    key = (
        federation.ledger.home.keys.get(state.members[federation.actor.get_member_number(state)].key)
        if can_sign
        else None
    )
    attestations = collect_attestations(history, source.evidence, provenance.round)
    write_private_file(path, read_model_bytes(source.evidence, get_checkpoint(state, provenance.round)))
    bom_path = None
    if ml_bom:
        bom_path = write_ml_bom(
            path, provenance, read_quality(source.evidence, get_checkpoint(state, provenance.round))
        )
    signature_path, signature_key_path = write_model_signature(path, key) if key and signature else (None, None)
    # The member's ML-DSA signature on these digests authenticates the BOM and the key of the model signature.
    related_files = {item.name: sha256(item.read_bytes()).hex() for item in (bom_path, signature_key_path) if item}
    predicate = vars(provenance) | {"attestations": attestations, "related_files": related_files}
    statement, public_key = write_statement(path, provenance.model, predicate, key) if key else (None, None)
    return ModelExportResult(
        round=provenance.round,
        model=provenance.model,
        standing=provenance.standing,
        place=provenance.place,
        doubtful=provenance.doubtful,
        file=str(path),
        statement=statement,
        public_key=public_key,
        approximate=provenance.approximate,
        releasability=provenance.releasability,
        attested_by=[approval.member for approval in attestations.approvals],
        ml_bom=str(bom_path) if bom_path else None,
        signature=str(signature_path) if signature_path else None,
        signature_key=str(signature_key_path) if signature_key_path else None,
    )
