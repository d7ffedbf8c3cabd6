"""Define the parts of the defence benchmark: which attacks meet which defences on which splits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from benchmarks.defence_splits import DIRICHLET_LAYOUTS, SHIFTED_UNCOVERED, SITE_LAYOUTS, SOURCES, Split
from benchmarks.defence_trials import TARGETED_FLIP, Trial
from fedledger.simulation.comparison import NO_ATTACK
from fl_core.screening.v2 import SIGNALS

SCREENING = "screening"
NO_VALIDATION = "no-validation"


class Coverage(Enum):
    """Select which of a data set's four Dirichlet splits an attack runs on."""

    ALL = "all four"
    HALF = "10 clients at one alpha, and 40 clients at the other"
    QUARTER = "one split of HALF: 10 clients on half of the data sets, and 40 on the others"
    SMALL = "the 10-client split of HALF"
    SMALL_QUARTER = "the 10-client splits of QUARTER"


@dataclass(frozen=True)
class Case:
    """Specify one row of a table. With a `layout`, it runs on that layout instead of the Dirichlet splits."""

    attack: str
    defence: str = SCREENING
    coverage: Coverage = Coverage.ALL
    layout: str | None = None
    disabled_signal: str | None = None

    def iter_trials(self, splits: Sequence[Split], repetition: int) -> Iterator[Trial]:
        """Yield this case's trials on the `splits` of repetition number `repetition`."""
        for split in splits:
            if self._includes(split, repetition):
                yield Trial(split, self.attack, self.defence, self.disabled_signal)

    def _includes(self, split: Split, repetition: int) -> bool:
        if self.layout or split.layout not in DIRICHLET_LAYOUTS:
            return split.layout == self.layout
        # The alpha alternates with the attack, the data set and the repetition, and is the same for every defence.
        rotation = _ATTACKS.index(self.attack) + list(SOURCES).index(split.data) + repetition
        small_low, small_high, large_low, large_high = DIRICHLET_LAYOUTS
        small, large = (small_low, large_high) if rotation % 2 else (small_high, large_low)
        is_small_turn = rotation // 2 % 2 == 0
        layouts = {
            Coverage.ALL: list(DIRICHLET_LAYOUTS),
            Coverage.HALF: [small, large],
            Coverage.QUARTER: [small if is_small_turn else large],
            Coverage.SMALL: [small],
            Coverage.SMALL_QUARTER: [small] if is_small_turn else [],
        }
        return split.layout in layouts[self.coverage]


@dataclass(frozen=True)
class Part:
    """Specify one table. Each of `baselines` runs on the same splits and attacks, and gets a pooled column."""

    title: str
    cases: Sequence[Case]
    baselines: Sequence[str] = ()


_QUARANTINED = ("noise", "noisy-sybil")
_STRONG = (
    "sign-flip",
    "last-layer",
    "scaling",
    "min-sum",
    "poisoned-fl",
    "ipm:mask=noise",
    "ipm:mask=honest",
    "poisoned-fl:mask=honest",
)
_OTHER = (
    "sybil",
    "alie",
    "ipm",
    "min-max",
    "min-sum:mask=noise",
    "noisy-rows",
    "fake-rows",
    "free-rider",
    "inflated-count",
)
_BACKDOORS = ("model-replacement", "neurotoxin")
_ADAPTIVE = "adaptive-backdoor"
_ATTACKS = (
    NO_ATTACK,
    TARGETED_FLIP,
    "backdoor",
    _ADAPTIVE,
    "label-flip",
    *_QUARANTINED,
    *_STRONG,
    *_OTHER,
    *_BACKDOORS,
)
_FREQUENT = ("label-flip", *_QUARANTINED, "sign-flip", "last-layer", "poisoned-fl", "ipm:mask=noise", "ipm:mask=honest")
_FREQUENT_WITHOUT_VALIDATION = ("label-flip", "sign-flip", "ipm:mask=noise", "ipm:mask=honest")
_BASELINES = ("fedavg", "nnm", "fltrust")
_ABLATED = (
    Case(NO_ATTACK, layout=SHIFTED_UNCOVERED),
    Case(TARGETED_FLIP, coverage=Coverage.SMALL),
    Case("backdoor", coverage=Coverage.SMALL),
    Case("noise", coverage=Coverage.SMALL_QUARTER),
    Case("noisy-sybil", coverage=Coverage.SMALL_QUARTER),
    Case("scaling", NO_VALIDATION, Coverage.SMALL_QUARTER),
    Case("label-flip", NO_VALIDATION, Coverage.SMALL_QUARTER),
    Case("ipm:mask=noise", NO_VALIDATION, Coverage.SMALL_QUARTER),
)

PARTS = {
    "no-attacker": Part(
        "No attacker: accuracy",
        [
            Case(NO_ATTACK, defence, coverage, layout)
            for layout in (None, *SITE_LAYOUTS)
            for defence, coverage in ((SCREENING, Coverage.ALL), (NO_VALIDATION, Coverage.HALF))
        ],
        ["nnm"],
    ),
    "untargeted": Part(
        "Untargeted attacks: accuracy",
        [
            Case(attack, coverage=Coverage.HALF if attack in _FREQUENT else Coverage.QUARTER)
            for attack in ("label-flip", *_QUARANTINED, *_STRONG, *_OTHER)
        ],
        ["fedavg"],
    ),
    "no-validation": Part(
        "Untargeted attacks with no validation set: accuracy",
        [
            Case(attack, defence, Coverage.HALF if attack in _FREQUENT_WITHOUT_VALIDATION else Coverage.QUARTER)
            for attack in ("label-flip", *_STRONG)
            for defence in (NO_VALIDATION, "nnm")
        ],
    ),
    "targeted": Part(
        "Targeted flipping: recall on the target",
        [Case(TARGETED_FLIP), Case(TARGETED_FLIP, NO_VALIDATION, Coverage.HALF)],
        _BASELINES,
    ),
    "backdoors": Part(
        "Backdoors: accuracy on triggered rows",
        [Case("backdoor"), *(Case(attack, coverage=Coverage.HALF) for attack in _BACKDOORS)],
        _BASELINES,
    ),
    "adaptive": Part(
        "The adaptive attack: accuracy on triggered rows", [Case(_ADAPTIVE, coverage=Coverage.HALF)], ["fedavg"]
    ),
    "quarantine": Part(
        "Quarantine",
        [
            Case(TARGETED_FLIP),
            *(Case(attack, coverage=Coverage.HALF) for attack in ("label-flip", *_QUARANTINED)),
            Case("sybil", coverage=Coverage.QUARTER),
        ],
    ),
    "version-1": Part(
        "Screening version 1: the measure of each attack's own table",
        [
            Case(attack, defence, coverage)
            for attack, coverage in (
                ("label-flip", Coverage.QUARTER),
                (TARGETED_FLIP, Coverage.HALF),
                ("backdoor", Coverage.QUARTER),
            )
            for defence in (SCREENING, "version-1")
        ],
    ),
    "ablation": Part(
        "Drop-one ablation, 8 or 10 clients (in brackets, attackers quarantined)",
        [replace(case, disabled_signal=signal) for signal in (None, *SIGNALS) for case in _ABLATED],
    ),
}
