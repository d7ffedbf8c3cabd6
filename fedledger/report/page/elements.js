"use strict";

/** Create an element. String children become text nodes, so they are never parsed as markup. */
function createElement(name, properties, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  node.append(...children);
  return node;
}

const getElement = (id) => document.getElementById(id);
const formatCount = (number) => number.toLocaleString("en");
const createTag = (status) => createElement("span", { className: `tag ${status}` }, status);
const createRoundLink = (number) => createElement("a", { href: `#round-${number}` }, number);
const createClientLink = (data, number) => createElement("a", { href: `#client-${number}` }, data.clients[number].name);

/** Show what `text` quotes in backticks as code. */
function createMessage(text) {
  const parts = text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
  return createElement("span", {}, ...parts);
}

function createDefinitionList(pairs) {
  const entries = Object.entries(pairs).filter(([, value]) => value != null && value !== "");
  return createElement(
    "dl",
    {},
    ...entries.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]),
  );
}

function createTable(columns, rows) {
  const head = createElement("tr", {}, ...columns.map((column) => createElement("th", { scope: "col" }, column)));
  const body = createElement("tbody", {});
  for (const cells of rows) body.append(createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell))));
  return createElement("table", {}, createElement("thead", {}, head), body);
}
