const MAX_PRINTED_ROWS = 250;
const MAX_INLINE_CELL_LENGTH = 40;

/** Paginates a table and adds a search field. `onPage` is called when the `shown` rows change. */
class Pager {
  constructor(table, size) {
    Object.assign(this, { size, onPage: () => {}, rows: [...table.tBodies[0].rows], start: 0 });
    this.columns = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
    this.matchingRows = this.rows;
    this.search = createElement("input", { type: "search", placeholder: "Search", ariaLabel: "Search this table" });
    this.rangeOutput = createElement("output", {});
    this.previous = createElement("button", { onclick: () => this.goToRow(this.start - size) }, "Previous");
    this.next = createElement("button", { onclick: () => this.goToRow(this.start + size) }, "Next");
    this.search.oninput = () => this.filterRows(this.search.value.trim().toLowerCase());

    const frame = createElement("div", { className: "paged", pager: this });
    table.replaceWith(frame);
    if (this.rows.length > size) {
      frame.append(
        createElement("div", { className: "pager" }, this.search, this.rangeOutput, this.previous, this.next),
      );
    }
    frame.append(createElement("div", { className: "scroller" }, table));
    this.goToRow(0);
  }

  filterRows(text) {
    this.matchingRows = this.rows.filter((row) => row.textContent.toLowerCase().includes(text));
    this.goToRow(0);
  }

  goToRow(start) {
    this.start = start;
    this.previous.disabled = start === 0;
    this.next.disabled = start + this.size >= this.matchingRows.length;
    this.shown = this.showRows(start, this.size);
    this.onPage();
  }

  setPrinting(isPrinting) {
    this.showRows(isPrinting ? 0 : this.start, isPrinting ? MAX_PRINTED_ROWS : this.size);
  }

  /** Give each cell its column's name, which a narrow screen shows instead of the header. */
  labelCells(row) {
    for (const cell of row.cells) {
      cell.dataset.label = this.columns[cell.cellIndex];
      cell.classList.toggle("empty", !cell.textContent.trim());
      cell.classList.toggle("long", cell.textContent.trim().length > MAX_INLINE_CELL_LENGTH);
    }
  }

  /** Show the search and the page of `other`, the pager of an earlier version of the same table. */
  copyPosition(other) {
    this.search.value = other.search.value;
    this.search.oninput();
    if (other.start < this.matchingRows.length) this.goToRow(other.start);
  }

  showRows(start, size) {
    const shown = this.matchingRows.slice(start, start + size);
    const visible = new Set(shown);
    for (const row of this.rows) row.hidden = !visible.has(row);
    for (const row of shown) this.labelCells(row);
    this.rangeOutput.value = shown.length
      ? `${formatCount(start + 1)} to ${formatCount(start + shown.length)} of ${formatCount(this.matchingRows.length)}`
      : "No row matches";
    return shown;
  }
}
