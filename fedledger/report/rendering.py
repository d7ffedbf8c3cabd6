"""Rendering of the report. User-supplied text reaches the page only escaped, or in the base64 data element."""

import re
from base64 import b64encode
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files

from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from fedledger.formatting import escape_unprintable, format_count, format_ranges, format_rule, format_unchecked
from fedledger.report.chart_data import pack_chart_data
from fedledger.report.contents import ClientStatistics, ReportContents
from fedledger.report.summary import build_release_answer, group_unchecked, has_only_local_roots
from fedledger.report.timeline import build_lineage_steps, describe_recovery_origin, find_exclusion_starts
from fl_core.audit import Verdict
from ledger.records.encoding import sha256
from ledger.records.parts import ARCHITECTURE_RULE, MAX_SCORE

MAX_LISTED_LINES = 1000

_PAGE_DIRECTORY = files(__package__) / "page"
_SCRIPTS = ("elements.js", "tables.js", "charts.js", "details.js", "main.js")
_STATUSES_BY_SEVERITY = ("banned", "suspended", "quarantined", "suspicious", "active")


def render_report(verdict: Verdict, contents: ReportContents) -> str:
    """Return the report as a self-contained HTML page."""
    scripts = load_scripts()
    return (
        build_environment()
        .get_template("report.html")
        .render(
            federation_id=verdict.rests_on.federation,
            has_sections=contents.status is not None,
            views=render_views(verdict, contents),
            scripts=map(Markup, scripts),
            content_security_policy=f"{build_content_security_policy(scripts)}; form-action 'none'",
        )
    )


def render_views(verdict: Verdict, contents: ReportContents) -> Markup:
    """Return the sections and their data, which the report and the console both show."""
    steps = build_lineage_steps(contents.events, contents.rounds, contents.unreleasable)
    template = build_environment().get_template("views.html")
    html = template.render(
        vars(contents),
        verdict=verdict,
        answer=build_release_answer(verdict, contents),
        has_only_local_roots=has_only_local_roots(verdict, contents),
        unchecked_groups=group_unchecked(verdict.unchecked),
        finding_rounds={finding.round for finding in verdict.findings},
        max_lines=MAX_LISTED_LINES,
        architecture_rule=ARCHITECTURE_RULE,
        steps=steps,
        origins={
            number: describe_recovery_origin(recipe, list(contents.clients))
            for number, recipe in contents.recipes.items()
        },
        ranked_clients=sorted(contents.clients.values(), key=_get_severity_key),
        exclusion_starts=find_exclusion_starts(contents.events),
        generated_at=datetime.now(UTC),
        version=version("fedledger"),
        data=Markup(pack_chart_data(verdict, contents, steps)),
    )
    return Markup(html)


def load_scripts() -> list[str]:
    """Return the source of Plotly and of the report's own script."""
    return [get_plotlyjs(), "\n".join((_PAGE_DIRECTORY / name).read_text("utf-8") for name in _SCRIPTS)]


def build_environment(*loaders: BaseLoader) -> Environment:
    """Return an autoescaping environment with the report's templates, and those of `loaders`."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(__package__, "page"), *loaders]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Escape bidirectional and invisible characters, which could make one name look like another.
        finalize=lambda value: value if isinstance(value, Markup) else escape_unprintable(value),
    )
    environment.filters.update(
        format_count=format_count,
        format_message=_format_message,
        format_minute=lambda time: f"{time:%Y-%m-%d %H:%M}",
        format_ranges=format_ranges,
        format_rule=format_rule,
        format_unchecked=format_unchecked,
    )
    return environment


def _format_message(message: object) -> Markup:
    """Escape `message`, and show what it quotes in backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escape(escape_unprintable(message))))


def _get_severity_key(client: ClientStatistics) -> tuple[int, int, int]:
    score = client.mean_score
    return (
        _STATUSES_BY_SEVERITY.index(client.info.status),
        client.info.reputation,
        MAX_SCORE if score is None else score,
    )


def compute_script_hash(script: str) -> str:
    """Return the hash of `script`, as a content security policy and an `integrity` attribute spell it."""
    return f"sha256-{b64encode(sha256(script.encode())).decode()}"


def build_content_security_policy(scripts: Sequence[str]) -> str:
    """Allow only `scripts` and no network request. Inline styles are allowed because Plotly generates them."""
    hashes = " ".join(f"'{compute_script_hash(script)}'" for script in scripts)
    return f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
