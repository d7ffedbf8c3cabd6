"""Parse `--attack` specifications."""

import inspect
import math
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedledger.simulation.attacks import backdoors, builtin, collusion
from fedledger.simulation.attacks.adaptive import AdaptiveBackdoorAttack
from fedledger.simulation.attacks.base import Attack
from fedledger.simulation.attacks.masks import MASKS
from fedledger.simulation.attacks.poisoned_fl import PoisonedFlAttack
from fedledger.simulation.attacks.targeted import LabeledTable, TargetedFlipAttack
from ledger.errors import FedLedgerError

BUILTIN_ATTACKS: dict[str, Callable[..., Attack]] = {
    "label-flip": builtin.LabelFlipAttack,
    "targeted-flip": TargetedFlipAttack,
    "noise": builtin.NoiseAttack,
    "sign-flip": builtin.SignFlipAttack,
    "last-layer": builtin.LastLayerAttack,
    "scaling": builtin.ScalingAttack,
    "alie": collusion.AlieAttack,
    "ipm": collusion.InnerProductAttack,
    "min-max": collusion.MinMaxAttack,
    "min-sum": collusion.MinSumAttack,
    "poisoned-fl": PoisonedFlAttack,
    "backdoor": backdoors.BackdoorAttack,
    "model-replacement": backdoors.ModelReplacementAttack,
    "neurotoxin": backdoors.NeurotoxinAttack,
    "adaptive-backdoor": AdaptiveBackdoorAttack,
    "noisy-rows": builtin.NoisyRowsAttack,
    "fake-rows": builtin.FakeRowsAttack,
    "free-rider": builtin.FreeRiderAttack,
    "sybil": builtin.SybilAttack,
    "noisy-sybil": builtin.NoisySybilAttack,
    "inflated-count": builtin.InflatedCountAttack,
}
_SPEC_SYNTAX = "KIND:FRACTION[:OPTION=VALUE...], such as label-flip:0.15:start=5"
_ROUND_OPTIONS = ("start", "on", "off")
_SCALE_OPTIONS = ("strength", "mask_scale")
_LABEL_OPTIONS = ("source", "target", "column")
_OPTIONS = (*_ROUND_OPTIONS, *_SCALE_OPTIONS, "mask", *_LABEL_OPTIONS)
# The lookaheads allow ":" and "+" in class and column names.
_OPTION_SEPARATOR = re.compile(r":(?=[\w-]+=)")
_SPEC_SEPARATOR = re.compile(r"\+(?=\s*[\w.-]+:\s*[\d.])")


@dataclass(frozen=True)
class AttackPlan:
    """Specify an attack, the fraction of clients that run it, and the rounds in which it is active."""

    attack: Attack
    fraction: float
    """The fraction of all clients that run the attack."""
    start: int = 1
    on: int = 1
    off: int = 0
    """From round `start`, the attack alternates between `on` active rounds and `off` inactive rounds."""
    mask: str | None = None
    """A key of `MASKS`, which selects how the attackers make their updates differ from each other."""
    mask_scale: float = 1.0

    def is_active(self, round_number: int) -> bool:
        """Return whether the attack is active in round `round_number`."""
        return round_number >= self.start and (round_number - self.start) % (self.on + self.off) < self.on


def split_attack_specs(text: str) -> list[str]:
    """Split `text` into the specifications that `+` joins."""
    return _SPEC_SEPARATOR.split(text)


def parse_attack_plan(text: str, table: LabeledTable | None = None) -> AttackPlan:
    """Parse `KIND:FRACTION[:OPTION=VALUE...]`, where KIND is a key of `BUILTIN_ATTACKS` or a `module.Class`.

    `table` resolves the names in the `source`, `target` and `column` options, and their defaults.
    """
    head, *assignments = _OPTION_SEPARATOR.split(text)
    try:
        kind, fraction_text = head.split(":")
        fraction = float(fraction_text)
        options = {key: _parse_option(text, key, value) for key, value in (part.split("=", 1) for part in assignments)}
    except ValueError:
        raise FedLedgerError(f"Cannot read the attack {text!r}. Expected {_SPEC_SYNTAX}.") from None
    if not 0 <= fraction <= 1:
        raise FedLedgerError(f"The fraction in {text!r} must be between 0 and 1, such as 0.15 for 15% of clients.")
    if ("on" in options) != ("off" in options):
        raise FedLedgerError(f"The attack {text!r} needs both on= and off= to switch on and off.")
    if "mask_scale" in options and "mask" not in options:
        raise FedLedgerError(f"The attack {text!r} has mask_scale= without mask=.")
    arguments = {key: options.pop(key) for key in ("strength", *_LABEL_OPTIONS) if key in options}
    return AttackPlan(_build_attack(kind.strip(), arguments, table), fraction, **options)


def _parse_option(text: str, key: str, value: str) -> Any:
    if key not in _OPTIONS:
        raise FedLedgerError(f"The attack {text!r} has no option {key!r}. Choose from {', '.join(_OPTIONS)}.")
    if key == "mask" and value not in MASKS:
        raise FedLedgerError(f"mask in {text!r} must be one of {', '.join(MASKS)}.")
    if key in _SCALE_OPTIONS:
        if not 0 <= float(value) < math.inf:
            raise FedLedgerError(f"The {key} in {text!r} must be a finite number, 0 or more.")
        return float(value)
    if key in _ROUND_OPTIONS:
        if not (float(value) >= 1 and float(value).is_integer()):
            raise FedLedgerError(f"{key} in {text!r} must be a whole number, 1 or more.")
        return int(float(value))
    return value


def _build_attack(kind: str, arguments: dict[str, Any], table: LabeledTable | None) -> Attack:
    if kind not in BUILTIN_ATTACKS and "." not in kind:
        raise FedLedgerError(
            f"There is no attack {kind!r}. Choose from {', '.join(BUILTIN_ATTACKS)}, or give module.Class."
        )
    names = {key: arguments.pop(key) for key in _LABEL_OPTIONS if key in arguments}
    arguments |= _resolve_label_options(kind, names, table)
    try:
        factory = BUILTIN_ATTACKS.get(kind) or pkgutil.resolve_name(kind)
        attack: Attack = factory(**arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise FedLedgerError(f"Cannot load the attack {kind!r}: {error}. Is its module on PYTHONPATH?") from error
    if not (hasattr(attack, "poison_rows") and hasattr(attack, "poison_updates")):
        raise FedLedgerError(f"{kind!r} is not an attack. Subclass fedledger.simulation.attacks.Attack.")
    return attack


def _resolve_label_options(kind: str, names: dict[str, str], table: LabeledTable | None) -> dict[str, Any]:
    """Convert the `source`, `target` and `column` options in `names` to arguments of the attack `kind`."""
    factory = BUILTIN_ATTACKS.get(kind)
    parameters = inspect.signature(factory).parameters if factory else ()
    if unsupported := [key for key in names if ("target" if key == "target" else "source") not in parameters]:
        raise FedLedgerError(f"The attack {kind!r} has no option {unsupported[0]!r}.")
    if table is None:
        if names:
            raise FedLedgerError(f"The option {min(names)!r} of the attack {kind!r} needs the table that it names.")
        return {}
    arguments: dict[str, Any] = {"target": table.find_class(names["target"])} if "target" in names else {}
    if "source" in parameters:
        arguments["source"] = table.find_source(names.get("source"), names.get("column"), arguments.get("target", 0))
    return arguments
