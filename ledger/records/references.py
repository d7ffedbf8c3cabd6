"""The evidence that a record references. Update tensors are referenced indirectly, through the update header."""

from contextlib import suppress

from ledger.crypto.signatures import list_signed_blobs
from ledger.errors import DecodeError
from ledger.records import actions, commands
from ledger.records.parts import Checkpoint
from ledger.records.signed import Record

# A checkpoint with both attachments has no blob named by its model digest: the tensors replace those in the base blob.
DELTA_BASE_ATTACHMENT = "delta/base"
DELTA_TENSORS_ATTACHMENT = "delta/tensors"


def get_delta_digests(checkpoint: Checkpoint) -> tuple[bytes, bytes] | None:
    """Return the digests of the base model and the changed tensors, or None if the model is stored whole."""
    digests = checkpoint.get_attachment_digests()
    if DELTA_BASE_ATTACHMENT in digests and DELTA_TENSORS_ATTACHMENT in digests:
        return digests[DELTA_BASE_ATTACHMENT], digests[DELTA_TENSORS_ATTACHMENT]
    return None


def list_model_digests(checkpoint: Checkpoint) -> list[bytes]:
    """Return the digests of the blobs that store the checkpoint's model. A delta's base blob comes first."""
    return list(get_delta_digests(checkpoint) or [checkpoint.model])


def list_record_references(record: Record) -> list[bytes]:
    """Return the digests of the blobs that `record` references directly."""
    return [*list_signed_blobs(record), *_list_digests(record.body)]


def decode_proposed_actions(data: bytes) -> tuple[actions.Action, ...]:
    """Decode a proposal's actions, or return () if malformed. Such a proposal can be pending but never executes."""
    with suppress(DecodeError):
        return actions.decode_actions(data)
    return ()


def list_action_references(data: bytes) -> list[bytes]:
    """Return the digests of the blobs that the encoded actions in `data` reference."""
    return [digest for action in decode_proposed_actions(data) for digest in _list_digests(action)]


def _list_digests(item: commands.Command | actions.Action) -> list[bytes]:
    match item:
        case commands.Genesis():
            return [founder.key for founder in item.founders]
        case commands.Enroll():
            return [client.key for client in item.clients]
        case (
            commands.RotateClientKey()
            | commands.RotateMemberKey()
            | actions.ReplaceClientKey()
            | actions.ReplaceMemberKey()
        ):
            return [item.key]
        case actions.AddMember():
            return [item.seat.key]
        case commands.Initialize() | commands.Commit() | actions.AdoptCheckpoint():
            return list_checkpoint_digests(item.checkpoint)
        case commands.Batch():
            return [item.notes]
        case commands.Publish():
            return [item.payload]
        case commands.Propose():
            return list_action_references(item.actions)
    return []


def list_checkpoint_digests(checkpoint: Checkpoint) -> list[bytes]:
    """Return the digests of the blobs that hold the model and the attachments of `checkpoint`."""
    return list(dict.fromkeys([*list_model_digests(checkpoint), *checkpoint.get_attachment_digests().values()]))
