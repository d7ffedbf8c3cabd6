"""The data that the report's scripts draw the charts and dialogs from."""

import gzip
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import msgspec

from fedledger.formatting import escape_unprintable, format_rule
from fedledger.queries.rounds import RoundInfo
from fedledger.report.contents import ReportContents
from fedledger.report.timeline import LineageStep
from fl_core.audit import Verdict
from ledger.records.parts import ARCHITECTURE_RULE


def pack_chart_data(verdict: Verdict, contents: ReportContents, steps: Sequence[LineageStep]) -> str:
    """Encode the data of the charts and dialogs as gzip and base64, which cannot contain a closing tag."""
    numbers = {name: client.number for name, client in contents.clients.items()}
    text_data = {
        "clients": [client.info for client in contents.clients.values()],
        "rounds": [_describe_round(round_) for round_ in contents.rounds],
        "findings": [vars(item) | {"client": numbers.get(item.client or "")} for item in verdict.findings],
        "disputes": verdict.disputes,
        "unreleasable": sorted(contents.unreleasable),
        "outcomes": [
            {"counted": counted, "status": status, "reason": reason} for counted, status, reason in contents.outcomes
        ],
        "claims": list(contents.claims),
        "events": [vars(event) | {"client": numbers.get(event.client or "")} for event in contents.events],
        "rollbacks": [{"from": step.start, "to": step.rounds[0]} for step in steps if step.kind == "rollback"],
        "head": contents.status.head if contents.status else None,
    }
    data = _escape_strings(msgspec.to_builtins(text_data)) | {"updates": contents.updates}
    return b64encode(gzip.compress(msgspec.json.encode(data), compresslevel=6)).decode()


def _describe_round(round_: RoundInfo) -> dict[str, Any]:
    return vars(round_) | {
        "rule": round_.rule and format_rule(round_.rule),
        "config": round_.config and str(round_.config),
        "label": "new architecture" if round_.rule == ARCHITECTURE_RULE else round_.kind,
    }


def _escape_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {escape_unprintable(key): _escape_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_strings(item) for item in value]
    return escape_unprintable(value) if isinstance(value, str) else value
