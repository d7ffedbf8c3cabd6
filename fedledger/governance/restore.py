"""Acceptance of a history that was deliberately restored from an older backup."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fedledger.governance.onboarding import join_from_bundle
from ledger.ledger import Ledger
from ledger.storage.home import Home, StrPath
from ledger.storage.trusted_roots import TrustedRoots
from ledger.storage.write_block import clear_write_block


@dataclass(frozen=True)
class RestoreResult:
    """The home's `previous` trusted root and its new one, `history`, each as COUNT:HEX."""

    previous: str | None
    history: str


def accept_restore(home: StrPath, bundle: StrPath | None = None) -> RestoreResult:
    """Make `home` trust its chain's current history, or that of `bundle`, even if it lacks records that the home read.

    If that history cannot be read, the home keeps its previous root.
    """
    local_home = Home(home)
    local_home.read_config()
    roots = TrustedRoots(local_home)
    with local_home.transaction():
        previous = roots.get_newest_root()
        # The marker counts the prunes of the previous history, so it could hide a prune of the restored one.
        local_home.pruning_marker.unlink(missing_ok=True)
        with roots.replace_on_success():
            if bundle is not None:
                join_from_bundle(local_home, Path(bundle))
            with closing(Ledger(local_home)) as ledger, ledger.open_view() as view:
                clear_write_block(local_home, "restored")
                return RestoreResult(str(previous) if previous else None, str(view.history))
