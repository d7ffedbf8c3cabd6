"""Computation of the checkpoint that a recovery recipe defines, for each recovery version.

Version 1 is the replay. Version 2 adds the projection, and a number of calibration rounds for either method.
A release adds a version and never changes one.
"""

import msgspec

from fl_core.forensics.projection import project_model
from fl_core.forensics.recovery import RebuiltCheckpoint, rebuild_checkpoint
from fl_core.forensics.stored_round import DecisionLookup, StoredRound
from fl_core.model import checkpoints, tensors
from fl_core.model.lineage import RecoveryRecipe, encode_recipe
from ledger.records.encoding import sha256
from ledger.records.parts import Attachment
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore

_VERSION_2_RULE = "recovery/2"


def compute_recovery(
    state: LedgerState, evidence: EvidenceStore, get_decisions: DecisionLookup, parent: int, recipe: RecoveryRecipe
) -> RebuiltCheckpoint:
    """Compute the child of the checkpoint `parent` that `recipe` defines. `recipe.exact` is recomputed, not read."""
    if recipe.version == 1 or recipe.target is None:
        replayed = rebuild_checkpoint(state, evidence, get_decisions, parent, recipe.sources)
        return replayed if recipe.version == 1 else attach_version_2_recipe(replayed, recipe)
    origin = checkpoints.get_checkpoint(state, parent)
    model = project_model(
        checkpoints.load_model(evidence, origin),
        checkpoints.load_model(evidence, checkpoints.get_checkpoint(state, recipe.target)),
        [StoredRound(state, evidence, get_decisions, source) for source in recipe.sources],
    )
    data = tensors.encode(model)
    checkpoint = checkpoints.build_child_checkpoint(parent, origin, _VERSION_2_RULE, sha256(data), {})
    return attach_version_2_recipe(RebuiltCheckpoint(checkpoint, [data], exact=False), recipe)


def attach_version_2_recipe(rebuilt: RebuiltCheckpoint, recipe: RecoveryRecipe) -> RebuiltCheckpoint:
    """Return `rebuilt` with `recipe` instead of the recipe that it has, if any."""
    data = encode_recipe(msgspec.structs.replace(recipe, exact=rebuilt.exact))
    digests = rebuilt.checkpoint.get_attachment_digests()
    replaced_digest = digests.get(checkpoints.RECOVERY_ATTACHMENT)
    digests[checkpoints.RECOVERY_ATTACHMENT] = sha256(data)
    attachments = tuple(Attachment(name, digest) for name, digest in sorted(digests.items()))
    return RebuiltCheckpoint(
        msgspec.structs.replace(rebuilt.checkpoint, rule=_VERSION_2_RULE, attachments=attachments),
        [*(blob for blob in rebuilt.blobs if sha256(blob) != replaced_digest), data],
        rebuilt.exact,
    )
