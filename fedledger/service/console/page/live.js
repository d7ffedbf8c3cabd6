"use strict";

const POLL_INTERVAL_MS = 3000;
const POLL_TIMEOUT_MS = 60000;
// After the proposals change, another one may be under the pointer. Its buttons stay disabled for this long.
const CLICK_DELAY_MS = 1500;

/** Parse `html`, which the service rendered and escaped, without running or loading anything. */
const parseFragment = (html) => createElement("template", { innerHTML: html }).content;

function showPendingProposals(html) {
  const section = getElement("pending");
  const fragment = parseFragment(html);
  if (fragment.textContent.trim() === section.textContent.trim()) return;
  section.replaceChildren(fragment);
  for (const button of section.querySelectorAll("button")) {
    button.disabled = true;
    setTimeout(() => (button.disabled = false), CLICK_DELAY_MS);
  }
}

/** Replace the views, and keep the scroll position, each table's search and page, and what is expanded. */
async function showViews({ id, html }) {
  const fragment = parseFragment(html);
  const data = await unpackData(fragment.getElementById("data").textContent);
  const views = getElement("views");
  const isFirst = viewData === null;
  const scrollPosition = scrollY;
  const pagers = new Map([...views.querySelectorAll("table")].map((table) => [table.id, getPager(table)]));
  const measure = views.querySelector("[name=measure]:checked")?.value;
  for (const details of fragment.querySelectorAll("details")) details.open = getElement(details.id)?.open;
  for (const input of fragment.querySelectorAll("[name=measure]")) input.checked = input.value === (measure ?? "reputation");
  const focusedElement = document.activeElement;

  views.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  views.replaceChildren(fragment);
  views.dataset.id = id;
  paginateTables();
  for (const table of views.querySelectorAll("table")) {
    const previous = pagers.get(table.id);
    if (previous) getPager(table).copyPosition(previous);
    if (previous?.search === focusedElement) getPager(table).search.focus({ preventScroll: true });
  }
  drawViews(data);
  scrollTo(scrollX, scrollPosition);
  if (isFirst) showDetail(data);
}

async function updatePage() {
  const url = `live?views_id=${getElement("views").dataset.id}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  if (response.status === 401) return location.reload();
  const { pending, freshness, views } = await response.json();
  showPendingProposals(pending);
  if (views) await showViews(views);
  getElement("freshness").replaceChildren(parseFragment(freshness));
}

async function pollService() {
  await viewsReady;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    if (document.hidden) continue;
    getElement("connection").hidden = await updatePage().then(
      () => true,
      () => false,
    );
  }
}

pollService();
