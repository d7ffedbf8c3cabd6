"""The policy: how updates are screened, weighted and combined. It is stored on the chain, and a quorum changes it."""

import logging
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from fl_core.screening import SCREENING_VERSIONS, ScreeningSettings
from fl_core.screening.api import VERSION_2_SETTINGS
from ledger.errors import FedLedgerError, UnsupportedVersionError
from ledger.records.json_limits import decode_json
from ledger.records.parts import MAX_SCORE, OnChainPolicy, Weighting
from ledger.rules.clients import MAX_SAMPLES
from ledger.rules.reputation import check_policy
from ledger.storage.files import read_file_limited

_VERSION = 1
_CONTRACT_FIELDS = ("rate", "accept_from", "suspicious_below", "quarantine_below", "release_from", "threat_cap")
_AGGREGATION_VERSION = 3
# What aggregation version 3 adds. These settings are stored on the chain only if they differ from their defaults.
_VERSION_3_CHOICES = ("krum", "bulyan", "custom", "yogi", "adagrad")
_VERSION_3_SETTINGS = ("malicious_count", "select_count", "aggregator", "variable_shapes", "sample_caps")
AGGREGATOR_PATTERN = r"[A-Za-z0-9_.-]{1,100}@[0-9a-f]{64}"
_RECOVERY_VERSION = 2
_VERSION_FIELDS = ("screening_version", "aggregation_version", "recovery_version")
_MAX_FILE_BYTES = 1 << 16
# tomllib needs memory quadratic in the number of parts of a key, and recurses into each array and inline table.
_MAX_TOML_DELIMITERS = 500

_log = logging.getLogger("fedledger")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A federation's settings, which docs/policy.md explains. Scores and reputation range from 0 to 1000."""

    screening: bool = True
    observe_only: bool = False
    thresholds: ScreeningSettings = field(default_factory=ScreeningSettings)

    rate: int = 250
    accept_from: int = 500
    suspicious_below: int = 750
    quarantine_below: int = 400
    release_from: int = 700

    weighting: Literal["samples", "trust", "threat"] = "samples"
    threat_cap: int = 500
    # Excluded from `==`, because it describes the clients and not the training.
    sample_caps: dict[str, int] = field(default_factory=dict, compare=False)

    rule: Literal["mean", "median", "trimmed-mean", "multi-krum", "krum", "bulyan", "custom"] = "mean"
    trim: float = 0.2
    malicious_count: int = 0
    select_count: int = 1
    aggregator: str | None = None
    variable_shapes: bool = False

    optimiser: Literal["none", "momentum", "adam", "yogi", "adagrad"] = "none"
    server_learning_rate: float | None = None
    momentum: float = 0.9
    beta_2: float = 0.99
    tau: float = 1e-3

    # Excluded from `==`, so that equal settings compare equal whichever release created the federation.
    screening_version: int = field(default=max(SCREENING_VERSIONS), compare=False)
    aggregation_version: int | None = field(default=None, compare=False)
    recovery_version: int = field(default=_RECOVERY_VERSION, compare=False)

    def __post_init__(self) -> None:
        _check_choices(vars(self))
        for name in ("screening", "observe_only", "variable_shapes"):
            self._require(name, isinstance(getattr(self, name), bool), "true or false")
        for name in _CONTRACT_FIELDS:
            value = getattr(self, name)
            self._require(name, type(value) is int and 0 <= value <= MAX_SCORE, f"an integer from 0 to {MAX_SCORE}")
        self._require("thresholds", isinstance(self.thresholds, ScreeningSettings), "a ScreeningSettings")
        for name in ("trim", "momentum", "beta_2", "tau", "server_learning_rate"):
            value = getattr(self, name)
            is_unset = value is None and name == "server_learning_rate"
            self._require(name, is_unset or (isinstance(value, Real) and not isinstance(value, bool)), "a number")
        self._require("trim", 0 <= self.trim < 0.5, "at least 0 and below 0.5")
        self._require("momentum", 0 <= self.momentum < 1, "at least 0 and below 1")
        self._require("beta_2", 0 <= self.beta_2 < 1, "at least 0 and below 1")
        self._require("tau", 0 < self.tau < math.inf, "above 0")
        rate = self.server_learning_rate
        self._require("server_learning_rate", rate is None or 0 < rate < math.inf, "above 0")
        _check_versions(vars(self))
        for name in VERSION_2_SETTINGS if self.screening_version == 1 else ():
            is_default = getattr(self.thresholds, name) == getattr(ScreeningSettings, name)
            self._require("screening_version", is_default, f"at least 2 if thresholds.{name} is set")
        self._check_sample_caps()
        self._check_rule_settings()
        check_policy(self.to_on_chain())

    def _check_sample_caps(self) -> None:
        is_valid = isinstance(self.sample_caps, dict) and all(
            isinstance(name, str) and type(cap) is int and 1 <= cap <= MAX_SAMPLES
            for name, cap in self.sample_caps.items()
        )
        self._require("sample_caps", is_valid, f"a dict from client name to an integer from 1 to {MAX_SAMPLES}")

    def _check_rule_settings(self) -> None:
        for name, minimum in (("malicious_count", 0), ("select_count", 1)):
            value = getattr(self, name)
            self._require(name, type(value) is int and minimum <= value < 1 << 32, f"an integer from {minimum} up")
        is_identifier = isinstance(self.aggregator, str) and bool(re.fullmatch(AGGREGATOR_PATTERN, self.aggregator))
        self._require("aggregator", self.aggregator is None or is_identifier, "NAME@DIGEST, with 64 hex digits")
        if self.rule == "custom":
            self._require("optimiser", self.optimiser == "none", "'none' if rule is 'custom'")
        elif self.aggregator or self.variable_shapes:
            self._require("rule", False, "'custom' if aggregator or variable_shapes is set")
        if self.variable_shapes:
            self._require("screening", not self.screening, "false if variable_shapes is set")
        if self.rule in _VERSION_3_CHOICES or self.optimiser in _VERSION_3_CHOICES:
            self._require("aggregation_version", self.rule_version >= 3, "at least 3 for this rule and optimiser")
        if self.rule_version < 3:
            for name in _VERSION_3_SETTINGS:
                self._require(name, getattr(self, name) == _get_default(name), "unset before aggregation version 3")

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise FedLedgerError(f"The policy's {name} must be {expected}, not {getattr(self, name)!r}.")

    @property
    def is_enforced(self) -> bool:
        """Return whether scores affect reputation, the whitelist, shares and clipping."""
        return self.screening and not self.observe_only

    @property
    def rule_version(self) -> int:
        """Return `aggregation_version`, or if that is None the latest version."""
        return self.aggregation_version or _AGGREGATION_VERSION

    def upgrade_versions(self) -> Policy:
        """Return this policy with the latest version of screening, aggregation and recovery."""
        return replace(self, **{name: getattr(Policy, name) for name in _VERSION_FIELDS})

    def describe_outdated_versions(self) -> list[str]:
        """Return one line for each version that `upgrade_versions` changes."""
        latest = _get_latest_versions()
        return [
            f"{name} {version} -> {latest[name]}"
            for name, version in self._get_versions().items()
            if version < latest[name]
        ]

    def _get_versions(self) -> dict[str, int]:
        versions = (self.screening_version, self.rule_version, self.recovery_version)
        return dict(zip(_VERSION_FIELDS, versions, strict=True))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as a dictionary that `from_dict` accepts."""
        return asdict(self)

    def to_on_chain(self) -> OnChainPolicy:
        """Encode this policy as the contract stores it."""
        settings = {name: value for name, value in self.to_dict().items() if name not in _VERSION_FIELDS}
        # An absent version means 1. Omitting it keeps such a policy readable by members who run an earlier release.
        settings |= {name: version for name, version in self._get_versions().items() if version != 1}
        for name in _VERSION_3_SETTINGS:
            if settings[name] == _get_default(name):
                del settings[name]
        if self.screening_version == 1:
            for name in VERSION_2_SETTINGS:
                del settings["thresholds"][name]
        elif self.thresholds.weight_limit != ScreeningSettings.weight_limit:
            _log.warning("thresholds.weight_limit has no effect from screening version 2. Use sample_caps.")
        contract_values = {name: settings.pop(name) for name in _CONTRACT_FIELDS}
        weighting = Weighting[settings.pop("weighting").upper()]
        text = msgspec.json.encode({"version": _VERSION, **settings}, enc_hook=float).decode()
        return OnChainPolicy(enforce=self.is_enforced, weighting=weighting, settings=text, **contract_values)

    @classmethod
    def from_on_chain(cls, on_chain: OnChainPolicy) -> Policy:
        """Decode an on-chain policy. Raises `UnsupportedVersionError` if it needs a later release."""
        try:
            settings = decode_json(on_chain.settings, dict[str, Any])
        except msgspec.DecodeError as error:
            raise FedLedgerError(f"The policy on the chain cannot be read ({error}). Propose a new one.") from error
        _check_version("format version", settings.pop("version", None), _VERSION)
        settings = dict.fromkeys(_VERSION_FIELDS, 1) | settings
        contract_values = {name: getattr(on_chain, name) for name in _CONTRACT_FIELDS}
        policy = cls.from_dict(settings | contract_values | {"weighting": Weighting(on_chain.weighting).name.lower()})
        if policy.is_enforced != on_chain.enforce:
            raise FedLedgerError("The policy on the chain contradicts itself about screening. Propose a new one.")
        is_latest = policy.rule_version == _AGGREGATION_VERSION
        return replace(policy, aggregation_version=None) if is_latest else policy

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Policy:
        """Build a policy from `values`. Raises `FedLedgerError` for an unknown or invalid setting."""
        _check_versions(values)  # first, because a later version may have other settings
        _check_names(values, cls)
        _check_choices(values)
        if isinstance(thresholds := values.get("thresholds"), Mapping):
            _check_names(thresholds, ScreeningSettings)
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise FedLedgerError(f"The policy is not valid: {error}. docs/policy.md lists the settings.") from error

    @classmethod
    def from_file(cls, path: Path | str) -> Policy:
        """Read a policy from TOML, or from JSON if `path` ends in .json. Omitted settings keep their defaults."""
        path = Path(path)
        try:
            text = read_file_limited(path, _MAX_FILE_BYTES).decode("utf-8-sig")
            if not text.strip():  # a failed `policy show > FILE` leaves an empty file, which would reset every setting
                raise FedLedgerError(f"{path} is empty. Start from the output of `fedledger policy show`.")
            is_json = path.suffix.lower() == ".json"
            return cls.from_dict(decode_json(text, dict) if is_json else _decode_toml(text))
        except (ValueError, RecursionError) as error:
            raise FedLedgerError(f"{path} is not a policy in UTF-8 TOML (or JSON, if named .json): {error}") from error


def to_on_chain_policy(policy: Policy) -> OnChainPolicy:
    """Encode a caller's `policy`. Raises `FedLedgerError` if it is not a `Policy`."""
    if not isinstance(policy, Policy):
        raise FedLedgerError(
            f"policy must be a Policy, got {type(policy).__name__}. Use Policy.from_dict or Policy.from_file."
        )
    return policy.to_on_chain()


def supports_partial_updates(on_chain: OnChainPolicy) -> bool:
    """Return whether `on_chain` requires every member to run a release that decodes partial updates."""
    try:
        return Policy.from_on_chain(on_chain).rule_version >= 3
    except FedLedgerError as error:
        return isinstance(error, UnsupportedVersionError)


def _decode_toml(text: str) -> dict[str, Any]:
    if max(map(text.count, ".[{")) > _MAX_TOML_DELIMITERS:
        raise ValueError(f"it has more than {_MAX_TOML_DELIMITERS} dots, brackets or braces")
    return tomllib.loads(text)


def _get_default(name: str) -> Any:
    return {} if name == "sample_caps" else getattr(Policy, name)


def _get_latest_versions() -> dict[str, int]:
    versions = (max(SCREENING_VERSIONS), _AGGREGATION_VERSION, _RECOVERY_VERSION)
    return dict(zip(_VERSION_FIELDS, versions, strict=True))


def _check_versions(values: Mapping[str, Any]) -> None:
    for name, latest in _get_latest_versions().items():
        if name in values and (name, values[name]) != ("aggregation_version", None):
            _check_version(name, values[name], latest)


def _check_version(name: str, version: object, latest: int) -> None:
    if type(version) is not int or version < 1:
        raise FedLedgerError(f"The policy's {name} must be an integer from 1 up, not {version!r:.80}.")
    if version > latest:
        raise UnsupportedVersionError(
            f"The policy's {name} is {version}, and this release has {latest} as the latest. Upgrade fedledger."
        )


def _check_choices(values: Mapping[str, Any]) -> None:
    for name, annotation in get_type_hints(Policy).items():
        if get_origin(annotation) is Literal and name in values and values[name] not in get_args(annotation):
            choices = ", ".join(get_args(annotation))
            raise FedLedgerError(f"The policy's {name} must be one of {choices}, not {values[name]!r}.")


def _check_names(values: Mapping[str, Any], settings_class: type) -> None:
    known_names = [setting.name for setting in fields(settings_class)]
    if unknown_names := values.keys() - known_names:
        raise FedLedgerError(
            f"The policy has no setting {min(unknown_names)!r}. Choose from: {', '.join(known_names)}."
        )
