
function makeSortable(table) {
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => {
    heading.querySelector("button").addEventListener("click", () => {
      const numeric = heading.classList.contains("number");
      const first = numeric && column > 0 ? "descending" : "ascending";
      const order = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")] ?? first;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", order);
      const cell = (body) => body.rows[0].cells[column];
      // Flagged rows and missing figures stay at the bottom in either direction.
      const demoted = (body) => 2 * body.classList.contains("flagged") + (numeric && !cell(body).dataset.value);
      const compare = (a, b) =>
        numeric ? a.dataset.value - b.dataset.value : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
      const sign = order === "ascending" ? 1 : -1;
      table.append(...[...table.tBodies].sort((a, b) => demoted(a) - demoted(b) || sign * compare(cell(a), cell(b)) || 0));
    });
  });
}

function drawRowCurves(figure, row) {
  figure.replaceChildren();
  const line = (key, style, extreme) => ({ row: { ...row, index: undefined, outer: "", ...style }, points: curve(row, key), name: key, extreme });
  linePlot(figure, [line("val_clean", { colour: null }), line("val_robust")], "Validation accuracy (%): clean (grey) and PGD-10", 220);
  linePlot(figure, [line("loss", {}, -1)], "Training loss", 150);
}

function drawPlots(section, rows, attack) {
  const sound = rows.filter((row) => !row.flagged);
  const lines = rows.map((row) => ({ row, points: curve(row, "val_robust"), name: row.label })).filter((line) => line.points.length);
  const [scatter, curves] = section.querySelectorAll(".plots figure > div");
  const legend = section.querySelector(".legend");
  for (const part of [scatter, curves, legend]) part.replaceChildren();
  scatter.parentNode.hidden = !sound.length;
  curves.parentNode.hidden = !lines.length;
  if (sound.length) scatterPlot(scatter, sound, attack);
  linePlot(curves, lines, "Robust validation accuracy (%)", 340);

  const drawn = [...sound, ...lines.map((line) => line.row)];
  for (const [method, colour] of new Map(drawn.map((row) => [row.method, row.colour]))) legendItem(legend, { colour }, method);
  for (const outer of new Set(drawn.map((row) => row.outer).filter(Boolean).sort())) legendItem(legend, { colour: null, outer }, outer, true);
}

function drawDifferences(table, gaps) {
  const reach = extent(gaps.flat().map(Math.abs))[1];
  table.tHead.rows[0].appendChild(document.createElement("th")).className = "forest";
  gaps.forEach((gap, index) => {
    const line = table.tBodies[index].rows[0];
    const verdict = line.lastElementChild;
    const plot = line.insertCell();
    plot.className = "forest";
    const word = verdict.firstElementChild.textContent;
    if (word === "better" || word === "worse") [verdict, plot].forEach((cell) => cell.classList.add(word));
    if (!word.includes("flagged")) intervalPlot(plot, gap, reach);
  });
}

function setUpBoard(section, { rows, attack, gaps }) {
  const bodies = [...section.querySelector(".ranking").tBodies];
  const filter = section.querySelector("input");
  rows.forEach((row, index) => {
    const body = bodies[index];
    const [line, about] = body.rows;
    body.dataset.row = row.index = index;
    body.style.setProperty("--colour", colourOf(row));
    const settings = [...about.querySelectorAll(".settings code")].map((code) => code.textContent.toLowerCase());
    // Names match anywhere; a setting only by its start, so that "at" does not find batch_size.
    row.matches = (word) => body.dataset.search.toLowerCase().includes(word) || settings.some((text) => text.startsWith(word));
    line.addEventListener("click", () => {
      about.hidden = !about.hidden;
      line.querySelector(".open").setAttribute("aria-expanded", !about.hidden);
      if (!about.hidden) drawRowCurves(about.querySelector("figure"), row);
    });
  });

  function refresh() {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    rows.forEach((row) => (bodies[row.index].hidden = !words.every(row.matches)));
    const shown = rows.filter((row) => !bodies[row.index].hidden);
    section.querySelector("output").value = words.length ? `${shown.length} of ${rows.length} rows` : "";
    drawPlots(section, shown, attack);
  }
  filter.addEventListener("input", refresh);
  addEventListener("resize", refresh);
  refresh();

  section.addEventListener("pointerover", (event) => {
    const index = event.target.closest("[data-row]")?.dataset.row;
    section.classList.toggle("focused", index !== undefined);
    section.querySelectorAll(".lit").forEach((node) => node.classList.remove("lit"));
    section.querySelectorAll(`[data-row="${index}"]`).forEach((node) => node.classList.add("lit"));
  });
  section.addEventListener("pointerleave", () => section.classList.remove("focused"));
  if (gaps.length) drawDifferences(section.querySelector(".differences"), gaps);
}

const plots = JSON.parse(document.getElementById("plots").textContent);
document.querySelectorAll("table").forEach(makeSortable);
document.querySelectorAll(".board").forEach((section, index) => setUpBoard(section, plots[index]));
