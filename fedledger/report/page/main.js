// The data of the views on the page, or null if it has none yet.
let viewData = null;

async function unpackData(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function bindChartToClientTable(data, pager) {
  const redraw = () => {
    const clients = pager.shown.map((row) => Number(row.dataset.client));
    drawReputation(
      data,
      getElement("reputation-chart"),
      clients,
      document.querySelector("[name=measure]:checked").value,
    );
  };
  document.querySelector(".controls").onchange = pager.onPage = redraw;
  redraw();
}

function setPrinting(isPrinting) {
  for (const frame of document.querySelectorAll(".paged")) frame.pager.setPrinting(isPrinting);
  for (const details of document.querySelectorAll("details")) details.open = isPrinting;
  fitCharts(isPrinting);
}

const getPager = (table) => table.closest(".paged").pager;

function paginateTables() {
  for (const table of document.querySelectorAll("#views table")) new Pager(table, table.id === "clients" ? 25 : 10);
}

function drawViews(data) {
  viewData = data;
  if (getElement("clients")) bindChartToClientTable(data, getPager(getElement("clients")));
  const charts = { "lineage-chart": drawLineage, "quality-charts": drawQuality, "exclusion-chart": drawExclusions };
  for (const [id, drawInto] of Object.entries(charts)) if (getElement(id)) drawInto(data, getElement(id));
}

async function main() {
  // Paginate the tables before anything triggers a layout, which is slow for long ones.
  paginateTables();
  if (getElement("data")) drawViews(await unpackData(getElement("data").textContent));

  addEventListener("hashchange", () => viewData && showDetail(viewData));
  addEventListener("beforeprint", () => setPrinting(true));
  addEventListener("afterprint", () => setPrinting(false));
  addEventListener("resize", () => fitCharts(matchMedia("print").matches));
  if (viewData) showDetail(viewData);
  document.body.dataset.ready = "";
}

const viewsReady = main();
