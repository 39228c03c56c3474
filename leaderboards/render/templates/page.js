
// `order` is "ascending" or "descending"; with no such column, the table returns to its first order.
function sortTable(table, column, order) {
  const headings = [...table.tHead.rows[0].cells];
  table.unsorted ??= [...table.tBodies];
  headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  headings[column]?.setAttribute("aria-sort", order);
  const numeric = headings[column]?.classList.contains("number");
  const cell = (body) => body.rows[0].cells[column];
  // Flagged rows and missing figures stay at the bottom in either direction.
  const demoted = (body) => 2 * body.classList.contains("flagged") + (numeric && !cell(body).dataset.value);
  const compare = (a, b) => (numeric ? a.dataset.value - b.dataset.value : a.textContent.localeCompare(b.textContent, "en", { numeric: true }));
  const sign = order === "ascending" ? 1 : -1;
  const sorted = [...table.unsorted];
  if (headings[column]) sorted.sort((a, b) => demoted(a) - demoted(b) || sign * compare(cell(a), cell(b)) || 0);
  if (sorted.some((body, index) => body !== table.tBodies[index])) table.append(...sorted);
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

function drawHistory(figure, { place, history }) {
  figure.replaceChildren();
  const clean = { name: "Clean", points: history.val_clean };
  const robust = { name: "Robust", place, points: history.val_robust };
  for (const [y, height, lines] of [
    ["Validation accuracy (%): clean (grey) and robust", 220, [clean, robust]],
    ["Training loss", 150, [{ name: "Loss", place, points: history.loss }]],
  ]) {
    const series = lines.filter((line) => line.points.length);
    if (series.length) PLOTS.lines(figure, { x: "Epoch", y, series }, height);
  }
}

// A board's view is its controls: the filter, the baseline, the sorted column and the open rows. The address follows it.
function setUpBoard(section, { rows, plots, gaps, baseline, latex }) {
  const [ranking, filter, picker, against] = [".ranking", "input", "select", ".against"].map((part) => section.querySelector(part));
  const tables = new Map([...section.querySelectorAll("template")].map((own) => [own.dataset.baseline, own.innerHTML]));
  tables.set(baseline, against?.innerHTML);
  let tabled = baseline;

  rows.forEach((row, place) => {
    const body = ranking.tBodies[place];
    const [line, about] = body.rows;
    const settings = [...about.querySelectorAll(".settings code")].map((code) => code.textContent.toLowerCase());
    // Names match anywhere; a setting only by its start, so that "at" does not find batch_size.
    const matches = (word) => body.dataset.search.toLowerCase().includes(word) || settings.some((text) => text.startsWith(word));
    Object.assign(row, { place, body, about, matches });
    body.style.setProperty("--colour", colourOf(place));
    about.querySelector(".permalink").href = `#${section.id}?row=${row.id}`;
    line.addEventListener("click", () => {
      open(row, about.hidden);
      remember();
    });
  });

  function open(row, wanted) {
    row.about.hidden = !wanted;
    row.body.querySelector(".open").setAttribute("aria-expanded", wanted);
    if (wanted && !row.body.hidden) drawHistory(row.about.querySelector("figure"), row);
  }

  function drawPlots(shown) {
    const area = section.querySelector(".plots");
    area.replaceChildren();
    const drawn = new Set();
    for (const plot of plots) {
      const picked = plot.kind === "intervals" && tabled !== baseline;
      const all = picked ? rows.filter((row) => row.id in gaps[tabled]).map(({ id, place }) => ({ place, points: [gaps[tabled][id]] })) : plot.series;
      const series = all.map((one) => ({ ...rows[one.place], ...one })).filter((one) => shown.has(one.id));
      if (!series.length) continue;
      const title = plot.kind === "intervals" ? `Differences from ${picker.selectedOptions[0].text}` : plot.title;
      const figure = add(area, "figure", { className: plot.kind });
      add(figure, "h3", { textContent: title });
      PLOTS[plot.kind](add(figure, "div"), { ...plot, title, series });
      add(figure, "p", { className: "readout" });
      const moved = figure.querySelector(".tether") ? " A point that would cover another is moved, and tied to its place." : "";
      const caption = add(figure, "figcaption", { textContent: `${plot.caption}${moved} ` });
      if (!picked) add(caption, "a", { href: plot.file, textContent: "PDF" });
      if (plot.kind !== "intervals") series.forEach((one) => drawn.add(one.place));
    }
    const legend = area.insertBefore(add(area, "p", { className: "legend" }), area.querySelector("figure:not(.intervals)"));
    rows.filter((row) => drawn.has(row.place)).forEach((row) => legendItem(legend, row));
  }

  function refresh() {
    if (picker && picker.value !== tabled) against.innerHTML = tables.get((tabled = picker.value));
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const shown = new Set(rows.filter((row) => words.every(row.matches)).map((row) => row.id));
    section.querySelectorAll("tbody[data-row]").forEach((body) => (body.hidden = !shown.has(body.dataset.row)));
    section.querySelector("output").value = words.length ? `${shown.size} of ${rows.length} rows` : "";
    rows.forEach((row) => open(row, !row.about.hidden));
    drawPlots(shown);
  }

  function remember() {
    const view = new URLSearchParams();
    const sorted = ranking.querySelector("[aria-sort]");
    if (filter.value) view.set("filter", filter.value);
    if (tabled !== baseline) view.set("baseline", tabled);
    if (sorted) view.set(sorted.getAttribute("aria-sort"), sorted.cellIndex);
    rows.filter((row) => !row.about.hidden).forEach((row) => view.append("row", row.id));
    history.replaceState(null, "", `#${section.id}${String(view) && "?"}${view}`);
  }

  function restore(view) {
    filter.value = view.get("filter") ?? "";
    if (picker) picker.value = tables.has(view.get("baseline")) ? view.get("baseline") : baseline;
    const order = view.has("ascending") ? "ascending" : "descending";
    sortTable(ranking, view.get(order), order);
    rows.forEach((row) => (row.about.hidden = !view.getAll("row").includes(row.id)));
    refresh();
  }

  function highlight(event) {
    const target = event.target.closest("[data-row]");
    section.classList.toggle("focused", Boolean(target));
    section.querySelectorAll("[data-row]").forEach((node) => node.classList.toggle("lit", node.dataset.row === target?.dataset.row));
    const readout = target?.closest(".plots figure")?.querySelector(".readout");
    section.querySelectorAll(".readout").forEach((node) => (node.textContent = node === readout ? target.querySelector("title").textContent : ""));
  }

  for (const control of [filter, picker]) control?.addEventListener("input", () => (refresh(), remember()));
  ranking.addEventListener("sorted", remember);
  for (const kind of ["pointerover", "pointerleave", "focusin"]) section.addEventListener(kind, highlight);
  section.addEventListener("click", ({ target }) => {
    if (target.matches(".copy-link")) remember(), copy(target, location.href);
    else if (target.matches(".copy-latex")) copy(target, latex);
    else if (target.matches(".copy")) copy(target, target.parentNode.nextElementSibling.textContent + "\n");
  });
  return { section, restore, refresh };
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest("th");
  if (!heading) return;
  const first = heading.classList.contains("number") && heading.cellIndex > 0 ? "descending" : "ascending";
  const order = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")] ?? first;
  sortTable(heading.closest("table"), heading.cellIndex, order);
  heading.closest("table").dispatchEvent(new Event("sorted"));
});

const data = JSON.parse(document.getElementById("data").textContent);
const boards = [...document.querySelectorAll(".board")].map((section, index) => setUpBoard(section, data[index]));

function followAddress() {
  const [id, query] = location.hash.slice(1).split("?");
  for (const { section, restore } of boards) restore(new URLSearchParams(section.id === id ? query : ""));
  const section = document.getElementById(id);
  (section?.querySelector('[aria-expanded="true"]') ?? section)?.scrollIntoView();
}
followAddress();
addEventListener("hashchange", followAddress);
addEventListener("pageshow", () => boards.forEach((board) => board.refresh())); // the browser may have refilled the controls
let width = innerWidth;
addEventListener("resize", () => width !== (width = innerWidth) && boards.forEach((board) => board.refresh()));
