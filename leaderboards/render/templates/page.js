// The page's controls: sorting, filtering, picking a baseline, copying, and keeping the view in the address.

const MOST_INTERVALS = 20; // The plot above the tables shows no more than this.
const boards = JSON.parse(document.getElementById("data").textContent);
const all = (parent, selector) => [...parent.querySelectorAll(selector)];

// Returns a table's sorted column and its order, or nothing if it stands in its first order.
function sortOf(table) {
  const heading = table.querySelector("[aria-sort]");
  return heading ? [heading.cellIndex, heading.getAttribute("aria-sort")] : [];
}

// `order` is "ascending" or "descending". With no such column, the table returns to its first order.
function sortTable(table, column, order) {
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  table.unsorted ??= [...table.tBodies];
  const lines = [...table.unsorted];
  if (headings[column]) {
    headings[column].setAttribute("aria-sort", order);
    const numeric = headings[column].classList.contains("number");
    const cell = (line) => line.rows[0].cells[column];
    const compare = (a, b) => (numeric ? a.dataset.value - b.dataset.value || 0 : a.textContent.localeCompare(b.textContent, "en", { numeric: true }));
    // Missing figures stay at the bottom in either direction, and flagged rows below those.
    const isFlagged = (line) => line.classList.contains("flagged");
    const isMissing = (line) => numeric && !cell(line).dataset.value;
    const sign = order === "ascending" ? 1 : -1;
    lines.sort((a, b) => isFlagged(a) - isFlagged(b) || isMissing(a) - isMissing(b) || sign * compare(cell(a), cell(b)));
  }
  if (lines.some((line, index) => line !== table.tBodies[index])) table.append(...lines);
}

// Every line carries itself in each format, so a copy is the lines that are shown, in their present order.
function tableText(table, format) {
  const lines = [...table.tBodies].filter((line) => !line.hidden).map((line) => line.dataset[format]);
  return `${[table.dataset[`${format}Start`], ...lines, table.dataset[`${format}End`]].filter(Boolean).join("\n")}\n`;
}

async function copy(button, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page served over plain HTTP has no clipboard object.
    const area = add(document.body, "textarea", { value: text, style: "position:fixed;opacity:0" });
    area.select();
    document.execCommand("copy");
    area.remove();
    button.focus();
  }
  button.label ??= button.textContent;
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = button.label), 1500);
}

// One section of the page. Its view is the filter, the baseline, each table's sorted column and the open rows.
class Section {
  constructor(element, board = { rows: [] }) {
    this.element = element;
    this.board = board;
    this.filter = element.querySelector("input");
    this.picker = element.querySelector("select");
    this.baseline = board.baseline;
    const lines = all(element, ".ranking > tbody");
    this.rows = board.rows.map((row, place) => ({ ...row, line: lines[place], details: lines[place].rows[1] }));
    for (const row of this.rows) {
      row.line.style.setProperty("--colour", row.colour);
      row.line.rows[0].addEventListener("click", () => {
        this.setOpen(row, row.details.hidden);
        storeInAddress(element);
      });
    }
    this.tablesByBaseline = new Map(all(element, "template").map((table) => [table.dataset.baseline, table.innerHTML]));
    this.tablesByBaseline.set(board.baseline, element.querySelector(".against")?.innerHTML);
    element.addEventListener("input", () => {
      this.redraw();
      storeInAddress(element);
    });
    // A finger that moves is scrolling, so only its tap counts as pointing.
    element.addEventListener("pointermove", (event) => event.pointerType === "mouse" && this.point(event));
    element.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && this.point(event));
    for (const type of ["click", "focusin"]) element.addEventListener(type, (event) => this.point(event));
  }

  setOpen(row, open) {
    row.details.hidden = !open;
    row.line.querySelector(".open").setAttribute("aria-expanded", open);
    const area = row.details.querySelector(".history");
    area.replaceChildren();
    if (open && !row.line.hidden) drawPlot(area, row.history);
  }

  switchBaseline(id) {
    const box = this.element.querySelector(".against");
    const sort = sortOf(box.querySelector("table"));
    this.baseline = id;
    box.innerHTML = this.tablesByBaseline.get(id);
    sortTable(box.querySelector("table"), ...sort);
  }

  redraw() {
    if (!this.filter) return;
    this.element.classList.remove("focused");
    if (this.picker && this.picker.value !== this.baseline) this.switchBaseline(this.picker.value);
    const shown = new Set(filteredRows(this.filter.value, this.rows).map((row) => row.id));
    for (const line of all(this.element, "tbody[data-row]")) line.hidden = !line.dataset.row.split(" ").some((id) => shown.has(id));
    this.element.querySelector("output").value = this.filter.value.trim() ? `${shown.size} of ${this.rows.length} rows` : "";
    for (const row of this.rows) this.setOpen(row, !row.details.hidden);
    this.drawPlots((series) => shown.has(series.row));
  }

  drawPlots(isShown) {
    const [top, middle, bottom] = [".asked", ".plots", ".tuning"].map((area) => this.element.querySelector(area));
    for (const area of [top, middle, bottom]) area.replaceChildren();
    const { planned, against, baseline, accuracies, tuning } = this.board;
    const asked = planned ?? against[baseline];
    drawPlot(top, asked, (_, index) => index < MOST_INTERVALS);
    const picked = against[this.baseline];
    if (picked !== asked || asked?.panels[0].series.length > MOST_INTERVALS) drawPlot(middle, picked, isShown);
    for (const plot of accuracies) drawPlot(middle, plot, isShown);
    drawPlot(bottom, tuning, isShown);
  }

  // Lights up the rows that are pointed at, in every table and plot, and shows what a plot reads there.
  point({ target, clientX, clientY, type }) {
    const svg = target.closest(".panels > div > svg");
    let found = [];
    if (type === "focusin" && target.targets) found = [{ group: target, spot: target.targets[0][0] }];
    else if (svg) found = nearestSpots(svg, clientX, clientY);
    for (const readout of all(this.element, ".readout")) readout.hidden = true;
    if (found.length) showReadings(found);

    const pointed = found.length ? found.map((one) => one.group) : [target.closest("[data-row]")];
    const ids = pointed.flatMap((node) => node?.dataset.row?.split(" ") ?? []);
    this.element.classList.toggle("focused", ids.length > 0);
    for (const node of all(this.element, "[data-row]")) node.classList.toggle("lit", ids.includes(node.dataset.row));
  }

  // Returns the view as pairs of a key and a value. A sort's key is its order and, after the first table, the table's place.
  view() {
    const pairs = [];
    if (this.filter?.value) pairs.push(["filter", this.filter.value]);
    if (this.baseline !== this.board.baseline) pairs.push(["baseline", this.baseline]);
    all(this.element, "table").forEach((table, place) => {
      const [column, order] = sortOf(table);
      if (order) pairs.push([`${order}${place || ""}`, column]);
    });
    return [...pairs, ...this.rows.filter((row) => !row.details.hidden).map((row) => ["row", row.id])];
  }

  restore(view) {
    if (this.filter) this.filter.value = view.get("filter") ?? "";
    if (this.picker) this.picker.value = this.tablesByBaseline.has(view.get("baseline")) ? view.get("baseline") : this.board.baseline;
    for (const row of this.rows) row.details.hidden = !view.getAll("row").includes(row.id);
    this.redraw();
    all(this.element, "table").forEach((table, place) => {
      const order = view.has(`ascending${place || ""}`) ? "ascending" : "descending";
      sortTable(table, view.get(`${order}${place || ""}`), order);
    });
  }
}

const sections = all(document, "section").map((element, place) => new Section(element, boards[place]));

// Returns an address that holds every section's view. The keys of other sections than `current` begin with their id.
function address(current, extra = []) {
  const pairs = sections.flatMap((section) => {
    const prefix = section.element === current ? "" : `${section.element.id}.`;
    return section.view().map(([key, value]) => [prefix + key, value]);
  });
  const query = String(new URLSearchParams([...pairs, ...extra]));
  return new URL(query ? `#${current.id}?${query}` : `#${current.id}`, location.href).href;
}

function storeInAddress(current) {
  history.replaceState(null, "", address(current));
}

function followAddress(scroll) {
  const [id, query] = location.hash.slice(1).split("?");
  const given = new URLSearchParams(query);
  for (const section of sections) {
    const prefix = section.element.id === id ? "" : `${section.element.id}.`;
    const pairs = [...given].filter(([key]) => key.startsWith(prefix));
    section.restore(new URLSearchParams(pairs.map(([key, value]) => [key.slice(prefix.length), value])));
  }
  const current = sections.find((section) => section.element.id === id);
  if (scroll && current) {
    const row = current.rows.find((one) => one.id === given.get("at")) ?? current.rows.find((one) => !one.details.hidden);
    (row?.line ?? current.element).scrollIntoView();
  }
}

const COPIES = {
  latex: (button) => tableText(button.closest(".table").querySelector("table"), "latex"),
  csv: (button) => tableText(button.closest(".table").querySelector("table"), "csv"),
  commands: (button) => `${button.closest(".about").querySelector("pre").textContent}\n`,
  link: (button) => address(button.closest("section")),
  row: (button) => address(button.closest("section"), [["at", button.closest("tbody").dataset.row]]),
};

document.addEventListener("click", (event) => {
  const [heading, link, button] = ["th", "nav a", "[data-copy]"].map((part) => event.target.closest(part));
  if (button) copy(button, COPIES[button.dataset.copy](button));
  if (link) {
    event.preventDefault();
    const section = document.getElementById(link.hash.slice(1));
    history.pushState(null, "", address(section));
    section.scrollIntoView();
  }
  if (heading) {
    const firstOrder = heading.matches(".number") && heading.cellIndex > 0 ? "descending" : "ascending";
    const reversed = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")];
    sortTable(heading.closest("table"), heading.cellIndex, reversed ?? firstOrder);
    storeInAddress(heading.closest("section"));
  }
});

// After a reload or the back button, the browser restores the scrolled place, and may refill the controls.
followAddress(performance.getEntriesByType("navigation")[0]?.type === "navigate");
addEventListener("hashchange", () => followAddress(true));
addEventListener("pageshow", () => sections.forEach((section) => section.redraw()));

// A phone's height changes as it scrolls, and only the width matters to the plots.
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (drawnWidth !== innerWidth) sections.forEach((section) => section.redraw());
  drawnWidth = innerWidth;
});
