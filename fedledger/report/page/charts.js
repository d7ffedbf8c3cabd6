const TEXT_COLOR = "#1c2733";
const BLUE = "#1f5fa8";
const GRAY = "#7b8794";
const RED = "#b3401f";
// Lower values are darker. Lightness is monotonic, so the scale is readable in grayscale and with color blindness.
const COLOR_SCALE = [
  [0, "#5c1a0b"],
  [0.35, "#c8562b"],
  [0.7, "#f0bf86"],
  [1, "#dfeaf5"],
];
const MAX_LABEL_LENGTH = 22;
const MAX_NARROW_LABEL_LENGTH = 14;
const PRINT_WIDTH = 700;
// Where a drag must scroll the page, and not zoom a chart.
const TOUCH_QUERY = "(any-pointer: coarse), (max-width: 700px)";

const isRecovery = (round) => round.kind === "recovery";

/** Truncate and escape `text`: Plotly parses a subset of HTML in labels. */
function formatLabel(text) {
  const characters = [...text];
  const maxLength = innerWidth < 500 ? MAX_NARROW_LABEL_LENGTH : MAX_LABEL_LENGTH;
  const short = characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}…` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function drawChart(data, chart, traces, { xaxis, yaxis, ...layout }, onClick = (point) => `round-${point.x}`) {
  const rounds = { range: [-0.6, data.rounds.length - 0.4], dtick: data.rounds.length < 12 ? 1 : undefined };
  const axisDefaults = { zeroline: false, automargin: true, gridcolor: "#e8ecf0" };
  const common = {
    font: { family: "system-ui, sans-serif", size: 11, color: TEXT_COLOR },
    margin: { l: 45, r: 10, t: 26, b: 36 },
    showlegend: false,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hovermode: "closest",
    dragmode: matchMedia(TOUCH_QUERY).matches ? false : "zoom",
    xaxis: { ...axisDefaults, ...rounds, title: { text: "round", standoff: 4 }, showgrid: false, ...xaxis },
    yaxis: { ...axisDefaults, fixedrange: true, ...yaxis },
  };
  Plotly.newPlot(chart, traces, { ...common, ...layout }, { displayModeBar: false, showTips: false });
  chart.on("plotly_click", ({ points }) => (location.hash = onClick(points[0])));
}

/** Return a marker per round and a line to its parent. `y` returns a round's y value, if it has one. */
function buildLineageTraces(data, y, hover) {
  const size = data.rounds.length > 60 ? 5 : 9;
  return [true, false].flatMap((superseded) => {
    const rounds = data.rounds.filter((round) => round.model && round.superseded === superseded && y(round) != null);
    const ends = rounds.flatMap((round) => [data.rounds[round.parent], round, null]);
    const color = superseded ? GRAY : BLUE;
    const getSymbol = (round) => (isRecovery(round) ? "diamond" : "circle") + (superseded ? "-open" : "");
    const lines = { x: ends.map((end) => end?.round), y: ends.map((end) => end && y(end)) };
    const marks = { x: rounds.map((round) => round.round), y: rounds.map(y) };
    const sizes = rounds.map((round) => (isRecovery(round) ? 12 : size));
    return [
      { ...lines, mode: "lines", hoverinfo: "skip", line: { color, width: 1.5, dash: superseded ? "dot" : "solid" } },
      {
        ...marks,
        mode: "markers",
        hovertemplate: `round %{x}${hover}<extra></extra>`,
        marker: {
          color,
          size: sizes,
          symbol: rounds.map(getSymbol),
          opacity: 1,
          line: { width: superseded ? 1.5 : 0 },
        },
      },
    ];
  });
}

function drawLineage(data, chart) {
  const getLane = (round) => (round.model ? Number(round.superseded) : 2);
  const maxLane = data.rounds.reduce((maximum, round) => Math.max(maximum, getLane(round)), 0);
  const roundsWithoutModel = data.rounds.filter((round) => !round.model).map((round) => round.round);
  const crosses = {
    x: roundsWithoutModel,
    y: roundsWithoutModel.map(() => 2),
    mode: "markers",
    marker: { symbol: "x", color: GRAY },
    hovertemplate: "round %{x}<extra></extra>",
  };
  const getPoint = (number) => ({ x: number, y: getLane(data.rounds[number]) });
  const buildAnnotation = (number, text, overrides) => ({
    ...getPoint(number),
    text,
    showarrow: false,
    yshift: 16,
    ...overrides,
  });
  const buildArrow = ({ from, to }) => {
    const tail = { ax: from, ay: getPoint(from).y, axref: "x", ayref: "y", standoff: 7, startstandoff: 7 };
    return { ...getPoint(to), ...tail, text: "", arrowhead: 2, arrowwidth: 1.5, arrowcolor: RED };
  };
  const annotations = [
    ...data.rollbacks.map(buildArrow),
    ...data.rollbacks.map(({ from }) => buildAnnotation(from, "rollback", { yshift: -16, font: { color: RED } })),
    ...data.rounds.filter(isRecovery).map(({ round, label }) => buildAnnotation(round, label)),
    buildAnnotation(data.head.round, "<b>current</b>", { yshift: data.rounds.some(isRecovery) ? 29 : 16 }),
  ];
  const ticktext = ["its ancestry", "superseded", "no model"].slice(0, maxLane + 1);
  const yaxis = { range: [maxLane + 0.6, -0.9], tickvals: [0, 1, 2].slice(0, maxLane + 1), ticktext, showgrid: false };
  const layout = { height: 105 + 42 * maxLane, margin: { l: 45, r: 24, t: 0, b: 36 }, yaxis, annotations };
  drawChart(data, chart, [...buildLineageTraces(data, getLane, ""), crosses], layout);
}

function drawQuality(data, row) {
  // Only a malicious coordinator records other metrics. The table of rounds lists all of them.
  const names = ["accuracy", "loss"].filter((name) => data.rounds.some((round) => name in round.quality));
  const charts = names.map((name) =>
    createElement("div", { className: "chart", role: "img", ariaLabel: `${name} by round` }),
  );
  row.append(...charts);
  names.forEach((name, index) => {
    const yaxis = { title: { text: name }, tickformat: name === "accuracy" ? ".3~%" : ".3~g" };
    drawChart(
      data,
      charts[index],
      buildLineageTraces(data, (round) => round.quality[name], ": %{y}"),
      { height: 220, yaxis },
    );
  });
}

function drawReputation(data, chart, clients, measure) {
  const z = clients.map(() => data.rounds.map(() => null));
  const crosses = { x: [], y: [] };
  clients.forEach((client, row) => {
    for (const update of listClientUpdates(data, client)) {
      z[row][update.round] = update[measure];
      if (update.counted !== false) continue;
      crosses.x.push(update.round);
      crosses.y.push(row);
    }
  });
  const isDense = data.rounds.length > 60;
  const cells = {
    type: "heatmap",
    z,
    zmin: 0,
    zmax: 1000,
    colorscale: COLOR_SCALE,
    colorbar: { thickness: 10, outlinewidth: 0, len: 1, ypad: 4 },
    xgap: isDense ? 0 : 1,
    ygap: 2,
    hoverinfo: "none",
  };
  const color = crosses.x.map((round, index) => (z[crosses.y[index]][round] < 500 ? "#fff" : TEXT_COLOR));
  const marker = { symbol: "x-thin", size: isDense ? 3 : 6, line: { color, width: isDense ? 0.7 : 1.3 } };
  const ticktext = clients.map((client) => formatLabel(data.clients[client].name));
  const yaxis = { range: [clients.length - 0.5, -0.5], tickvals: [...clients.keys()], ticktext, showgrid: false };
  const layout = { height: 50 + 18 * Math.max(clients.length, 4), margin: { l: 45, r: 10, t: 6, b: 36 }, yaxis };
  const traces = [cells, { ...crosses, mode: "markers", marker, hoverinfo: "skip" }];
  drawChart(data, chart, traces, layout, (point) => `client-${clients[point.y]}`);
  chart.on(
    "plotly_hover",
    ({ points: [point] }) => (getElement("cell").value = formatCell(data, clients[point.y], point.x)),
  );
  chart.on("plotly_unhover", () => (getElement("cell").value = ""));
}

function formatCell(data, client, round) {
  const update = listClientUpdates(data, client).find((update) => update.round === round);
  const values = update ? `reputation ${update.reputation}, score ${update.score}` : "no update";
  return `${data.clients[client].name}, round ${round}: ${values}${update?.reason ? `; ${update.reason.replaceAll("`", "")}` : ""}`;
}

function drawExclusions(data, chart) {
  const buildBars = (name, counted, marker) => ({
    type: "bar",
    name,
    marker,
    y: data.updates.map(({ outcome }) => outcome.filter((index) => data.outcomes[index].counted === counted).length),
    hovertemplate: `round %{x}: %{y} ${name}<extra></extra>`,
  });
  const traces = [buildBars("did not count", false, { color: RED }), buildBars("counted", true, { color: "#c9dbee" })];
  if (data.outcomes.some(({ counted }) => counted === null)) traces.push(buildBars("unknown", null, { color: GRAY }));
  drawChart(data, chart, traces, {
    height: 190,
    barmode: "stack",
    showlegend: true,
    yaxis: { title: { text: "updates" } },
  });
}

function drawClient(data, chart, updates) {
  const buildSeries = (name, color, overrides) => ({
    name,
    x: updates.map((update) => update.round),
    y: updates.map((update) => update[name]),
    marker: { color, ...overrides },
    mode: name === "score" ? "markers" : "lines+markers",
    hovertemplate: `round %{x}: ${name} %{y}<extra></extra>`,
  });
  const traces = [buildSeries("reputation", BLUE, { size: 4 }), buildSeries("score", RED, { symbol: "square-open" })];
  drawChart(data, chart, traces, { height: 210, showlegend: true, yaxis: { range: [-50, 1050] } });
}

/** Resize the charts. The paper width cannot be measured before printing, so `PRINT_WIDTH` is assumed. */
function fitCharts(isPrinting) {
  for (const chart of document.querySelectorAll(".js-plotly-plot")) {
    const chartsPerRow = chart.parentElement.matches(".row") ? chart.parentElement.children.length : 1;
    const width = isPrinting ? (PRINT_WIDTH - 16 * (chartsPerRow - 1)) / chartsPerRow : chart.clientWidth;
    if (width) Plotly.relayout(chart, { width });
  }
}
