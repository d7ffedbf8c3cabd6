"""Classification of missing evidence: unchecked if a vote pruned it, and otherwise a finding."""

from dataclasses import replace

from fl_core.audit.history import ReplayedHistory
from fl_core.audit.verdict import Finding, FindingCollector, Unchecked
from fl_core.model.pruned_models import find_pruned_blobs
from ledger.index.prune_orders import find_pruned_models, find_withdrawn_clients

_TOPIC = "pruned"
_ROUND_DETAIL = "A vote pruned the update tensors, so model and signals are unchecked."
_CLIENT_DETAIL = "A vote pruned the update tensors of a withdrawn client, so model and signals are unchecked."
_MODEL_DETAIL = "A vote pruned a model by a retention rule, so the checks that read it did not run."


class MissingEvidenceClassifier:
    """Classify missing evidence by the votes in the whole of `history`, because a prune follows what it deletes."""

    def __init__(self, history: ReplayedHistory) -> None:
        self._history = history
        self._state = history.get_state()
        self._withdrawn_clients = find_withdrawn_clients(self._state, history.prune_orders)
        self._model_blobs = find_pruned_blobs(self._state, find_pruned_models(self._state, history.prune_orders))

    def classify_report(self, report: FindingCollector) -> FindingCollector:
        """Return `report` with the pruned evidence as unchecked items, and all other missing evidence as findings."""
        if not report.missing_tensors and not report.missing_digests:
            return report
        findings = []
        unchecked = list(report.unchecked)
        candidates = [(finding, False) for finding in report.findings]
        for finding, is_tensor in [*candidates, *((finding, True) for finding in report.missing_tensors)]:
            if pruned_model := self._model_blobs.get(report.missing_digests.get(finding, b"")):
                unchecked.append(Unchecked(_TOPIC, _MODEL_DETAIL, report.round or pruned_model))
            elif is_tensor and (item := self._explain_missing_tensors(report, finding)):
                unchecked.append(item)
            else:
                findings.append(finding)
        return replace(report, findings=findings, unchecked=unchecked)

    def _explain_missing_tensors(self, report: FindingCollector, finding: Finding) -> Unchecked | None:
        """A finding that names no client is on evidence that derives from all updates of the rounds."""
        assert report.round is not None
        rounds = [report.round, *report.source_rounds]
        if any(round_.pruned for round_ in self._state.rounds.get_many(rounds)):
            return Unchecked(_TOPIC, _ROUND_DETAIL, report.round)
        withdrawn_names = {
            self._state.clients[entry.client].name
            for number in rounds
            if number in self._withdrawn_clients
            for entry, _ in self._history.get_decisions(number)
            if entry.client in self._withdrawn_clients[number]
        }
        if finding.client in withdrawn_names or (finding.client is None and withdrawn_names):
            return Unchecked(_TOPIC, _CLIENT_DETAIL, report.round)
        return None
