"""Simulate attacks. Screening receives only the signed updates, never the list of attackers."""

from fedledger.simulation.attacks.adversary import Adversary
from fedledger.simulation.attacks.backdoors import BackdoorAttack
from fedledger.simulation.attacks.base import Attack, AttackContext
from fedledger.simulation.attacks.plans import BUILTIN_ATTACKS, AttackPlan, parse_attack_plan, split_attack_specs
from fedledger.simulation.attacks.targeted import LabeledTable, TargetedFlipAttack

__all__ = [
    "BUILTIN_ATTACKS",
    "Adversary",
    "Attack",
    "AttackContext",
    "AttackPlan",
    "BackdoorAttack",
    "LabeledTable",
    "TargetedFlipAttack",
    "parse_attack_plan",
    "split_attack_specs",
]
