"""The ledger in a Flower app: `Audited` on the server, `signing_mod` on the clients. See docs/flower.md."""

from typing import TYPE_CHECKING

from fedledger.extras import build_lazy_getattr

if TYPE_CHECKING:
    from fedledger.flower.mod import signing_mod
    from fedledger.flower.strategy import Audited, AuditedFedAvg
    from fedledger.flower.wire import to_arrays, to_weights
    from fl_core.policy import Policy
    from fl_core.screening import Validation

__all__ = ["Audited", "AuditedFedAvg", "Policy", "Validation", "signing_mod", "to_arrays", "to_weights"]

# A SuperNode starts a process for each message, so the server-side modules are imported lazily.
__getattr__ = build_lazy_getattr(
    "flower",
    {
        "Audited": "fedledger.flower.strategy",
        "AuditedFedAvg": "fedledger.flower.strategy",
        "Policy": "fl_core.policy",
        "Validation": "fl_core.screening",
        "signing_mod": "fedledger.flower.mod",
        "to_arrays": "fedledger.flower.wire",
        "to_weights": "fedledger.flower.wire",
    },
)
