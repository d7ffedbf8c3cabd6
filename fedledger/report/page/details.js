const UPDATE_COLUMNS = ["Counted", "Share", "Samples", "Score", "Reputation", "Status", "Reason", "Declared"];
const MAX_DETAIL_FINDINGS = 20;

function getUpdate(data, round, index) {
  const { client, outcome, samples, score, reputation, share, claims } = data.updates[round];
  const values = { samples: samples[index], score: score[index], reputation: reputation[index], share: share[index] };
  return { round, client: client[index], ...values, claims: data.claims[claims[index]], ...data.outcomes[outcome[index]] };
}

function listClientUpdates(data, client) {
  return data.updates.flatMap((columns, round) => {
    const index = columns.client.indexOf(client);
    return index < 0 ? [] : [getUpdate(data, round, index)];
  });
}

function buildUpdateCells({ counted, share, samples, score, reputation, status, reason, claims }) {
  const shareText = share === null ? "unweighted" : `${share}%`;
  const outcome = counted === null ? ["unknown", "unknown"] : counted ? ["yes", shareText] : ["✕ no", ""];
  return [...outcome, formatCount(samples), score, reputation, createTag(status), createMessage(reason), claims];
}

function buildStandingTag(data, round) {
  if (round.standing !== "final" || !data.unreleasable.includes(round.round)) return createTag(round.standing);
  return createElement("span", { className: "tag unreleasable" }, "final, not releasable");
}

function formatRecovery({ exact, removed }) {
  return `${exact ? "exact" : "approximate"}, without ${removed.join(", ")}`;
}

/** Return a heading and a table, without the columns that are empty in every row. */
function buildTitledTable(title, columns, rows) {
  if (!rows.length) return [];
  const isUsed = columns.map((_, index) => rows.some((cells) => (cells[index].textContent ?? cells[index]) !== ""));
  const table = createTable(
    columns.filter((_, index) => isUsed[index]),
    rows.map((cells) => cells.filter((_, index) => isUsed[index])),
  );
  return [createElement("h3", {}, title), table];
}

/** `buildSubjectCell` returns the cell with the client or round of an event. */
function buildEventTable(events, column, buildSubjectCell) {
  const formatMinute = (event) => event.time.slice(0, 16).replace("T", " ");
  const rows = events.map((event) => [
    formatMinute(event),
    event.kind,
    buildSubjectCell(event),
    event.by,
    // The details of other events are a member's own text.
    ["dispute", "void"].includes(event.kind) ? createMessage(event.detail) : event.detail,
  ]);
  return buildTitledTable("Events", ["When", "Event", column, "Signed by", "Detail"], rows);
}

/** Return a banner for `findings`. `buildSubject` returns the link to a finding's client or round, if it has one. */
function buildFindingBanners(findings, buildSubject) {
  if (!findings.length) return [];
  const lines = findings
    .slice(0, MAX_DETAIL_FINDINGS)
    .map((item) => createElement("p", {}, createTag(item.rule), " ", ...buildSubject(item), createMessage(item.detail)));
  const title = `✕ The audit has ${formatCount(findings.length)} finding${findings.length > 1 ? "s" : ""} here`;
  return [createElement("div", { className: "banner failed" }, createElement("b", {}, title), ...lines)];
}

function buildClientDetail(data, number) {
  const client = data.clients[number];
  const updates = listClientUpdates(data, number);
  const events = data.events.filter((event) => event.client === number);
  const rows = updates.map((update) => [createRoundLink(update.round), ...buildUpdateCells(update)]).reverse();
  const countedCount = updates.filter((update) => update.counted).length;
  const unknownCount = updates.filter((update) => update.counted === null).length;
  const chart = createElement("div", { className: "chart", role: "img", ariaLabel: "Reputation and score by round" });
  return {
    title: `Client ${client.name}`,
    parts: [
      ...buildFindingBanners(
        data.findings.filter((finding) => finding.client === number),
        ({ round }) => (round === null ? [] : ["Round ", createRoundLink(round), ": "]),
      ),
      createDefinitionList({
        Status: createTag(client.status),
        "If screening were enforced": client.would_be,
        Reputation: `${client.reputation} of 1000`,
        Updates: `${countedCount} of ${updates.length} counted${unknownCount ? `, ${unknownCount} unknown` : ""}`,
        Sponsor: client.sponsor,
        "Enrollment number": number,
        "Sample cap": client.max_samples === 2 ** 30 - 1 ? "none" : formatCount(client.max_samples),
        Key: createElement("code", {}, client.key),
      }),
      ...(updates.length ? [chart] : []),
      ...buildTitledTable("Updates", ["Round", ...UPDATE_COLUMNS], rows),
      ...buildEventTable(events, "Round", (event) => (event.round === null ? "" : createRoundLink(event.round))),
    ],
    onShown: () => updates.length && drawClient(data, chart, updates),
  };
}

function buildRoundDetail(data, number) {
  const round = data.rounds[number];
  const updates = data.updates[number].client.map((_, index) => getUpdate(data, number, index));
  updates.sort((first, second) => first.counted - second.counted || first.score - second.score);
  const rows = updates.map((update) => [createClientLink(data, update.client), ...buildUpdateCells(update)]);
  const events = data.events.filter((event) => event.round === number);
  const disputes = data.disputes
    .filter((dispute) => dispute.round === number)
    .map(({ member, outcome, reason }) => [member, outcome, createMessage(reason)]);
  return {
    title: `Round ${number}`,
    parts: [
      ...buildFindingBanners(
        data.findings.filter((finding) => finding.round === number),
        ({ client }) => (client === null ? [] : [createClientLink(data, client), ": "]),
      ),
      createDefinitionList({
        Status: createElement(
          "span",
          {},
          buildStandingTag(data, round),
          " ",
          round.superseded ? createTag("superseded") : "",
        ),
        "Void reason": round.void_reason,
        Parent: number ? createRoundLink(round.parent) : null,
        Model: round.model && createElement("code", {}, round.model),
        Rule: round.rule,
        Configuration: round.config && createElement("code", {}, round.config),
        Recovery: round.recovery && formatRecovery(round.recovery),
        "Quality, as asserted": Object.entries(round.quality)
          .map((pair) => pair.join(" "))
          .join(", "),
        "Attested by": round.attested_by.join(", "),
        "Disputed by": round.disputed_by.join(", "),
        "Update tensors": round.pruned ? "deleted by a vote" : null,
      }),
      ...buildTitledTable("Disputes", ["Member", "Outcome", "Reason"], disputes),
      ...buildTitledTable("Updates, those that did not count first", ["Client", ...UPDATE_COLUMNS], rows),
      ...buildEventTable(events, "Client", (event) =>
        event.client === null ? "" : createClientLink(data, event.client),
      ),
    ],
  };
}

/** Open the dialog that the URL fragment names, so that links and the back button work. */
function showDetail(data) {
  const dialog = document.querySelector("dialog");
  const [, kind, digits] = location.hash.match(/^#(client|round)-(\d+)$/) ?? [];
  const number = Number(digits);
  if (!data[`${kind}s`]?.[number]) return dialog.close();
  const { title, parts, onShown } = (kind === "client" ? buildClientDetail : buildRoundDetail)(data, number);
  const close = createElement("form", { method: "dialog" }, createElement("button", {}, "Close"));
  dialog.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  const header = createElement("header", {}, createElement("h2", { id: "detail-title" }, title), close);
  dialog.replaceChildren(header, createElement("p", { className: "print-only" }, getElement("context").textContent), ...parts);
  for (const table of dialog.querySelectorAll("table")) new Pager(table, 15);
  // A fragment that matches no element preserves the scroll position.
  dialog.onclose = () => dialog.open || location.replace("#closed");
  if (!dialog.open) dialog.showModal();
  onShown?.();
  close.firstChild.focus({ preventScroll: true });
  dialog.scrollTop = 0;
}
