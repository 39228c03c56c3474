"use strict";

const PALETTE = ["#2f74d0", "#e07b12", "#1a9c6b", "#c9479a", "#8461d6", "#b39500", "#12a3b8", "#d6453d", "#8a6a4f", "#6b9e1f"];
const colourOf = (row) => (row.colour === null ? "var(--muted)" : PALETTE[row.colour % PALETTE.length]);
const extent = (values) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);

function draw(parent, tag, attributes, text) {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  return node;
}

// Maps the values onto the pixels from `start` to `end`, with round ticks about `gap` pixels apart.
function scale(values, start, end, gap, smallestStep = 0) {
  let [low, high] = extent(values);
  const margin = (high - low) * 0.05 || 1;
  [low, high] = [low - margin, high + margin];
  const rough = Math.max(((high - low) * gap) / Math.abs(end - start), smallestStep);
  const step = [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(rough))).find((s) => s >= rough);
  const place = (value) => +(start + ((value - low) / (high - low)) * (end - start)).toFixed(1);
  place.ticks = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) place.ticks.push(+(i * step).toPrecision(6));
  return place;
}

function axes(parent, xs, ys, xTitle, yTitle, height, smallestStep) {
  const width = parent.clientWidth;
  const svg = draw(parent, "svg", { width: "100%", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yTitle} against ${xTitle}` });
  const [left, right, top, bottom] = [36, width - 10, 30, height - 40];
  const [x, y] = [scale(xs, left, right, 50, smallestStep), scale(ys, bottom, top, 30)];
  for (const tick of x.ticks) {
    draw(svg, "line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom });
    draw(svg, "text", { x: x(tick), y: bottom + 16, "text-anchor": "middle" }, tick);
  }
  for (const tick of y.ticks) {
    draw(svg, "line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) });
    draw(svg, "text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, tick);
  }
  draw(svg, "text", { x: (left + right) / 2, y: height - 6, "text-anchor": "middle" }, xTitle);
  draw(svg, "text", { x: 0, y: 18 }, yTitle);
  return { svg, x, y };
}

function series(svg, row, tooltip) {
  const group = draw(svg, "g", { class: row.outer === "MSGD" ? "series msgd" : "series", style: `--colour:${colourOf(row)}` });
  if (row.index !== undefined) group.dataset.row = row.index;
  if (tooltip) draw(group, "title", {}, tooltip);
  return group;
}

function mark(group, row, x, y, r) {
  if (row.outer === "ENGM-fast") draw(group, "rect", { class: "mark", x: x - r, y: y - r, width: 2 * r, height: 2 * r });
  else draw(group, "circle", { class: "mark", cx: x, cy: y, r });
}

const curve = (row, key) => row.curves.epoch.map((epoch, i) => [epoch, row.curves[key][i]]).filter(([, v]) => v !== null);

function scatterPlot(parent, rows, attack) {
  const { svg, x, y } = axes(parent, rows.map((row) => row.clean), rows.flatMap((row) => row.robust), "Clean accuracy (%)", `Accuracy (%): ${attack}`, 340);
  for (const row of rows) {
    const [mean, low, high] = row.robust;
    const group = series(svg, row, `${row.label}\nclean ${row.clean}, robust ${mean}`);
    draw(group, "line", { class: "bar", x1: x(row.clean), x2: x(row.clean), y1: y(low), y2: y(high) });
    mark(group, row, x(row.clean), y(mean), 5);
  }
}

// Each line is { row, points, name, extreme }; `extreme` is 1 to mark its peak and -1 for its trough.
function linePlot(parent, lines, title, height) {
  const all = lines.flatMap((line) => line.points);
  if (!all.length) return;
  const { svg, x, y } = axes(parent, all.map((p) => p[0]), all.map((p) => p[1]), "Epoch", title, height, 1);
  for (const { row, points, name, extreme = 1 } of lines.filter((line) => line.points.length)) {
    const best = points.reduce((a, b) => (extreme * b[1] > extreme * a[1] ? b : a));
    const group = series(svg, row, `${name}\nbest ${best[1]} at epoch ${best[0]}, last ${points.at(-1)[1]}`);
    draw(group, "path", { d: "M" + points.map(([epoch, value]) => `${x(epoch)},${y(value)}`).join("L") });
    mark(group, row, x(best[0]), y(best[1]), 3.5);
  }
}

function intervalPlot(parent, [mean, low, high], reach) {
  const svg = draw(parent, "svg", { width: 200, height: 22, "aria-hidden": true });
  const x = scale([-reach, reach], 4, 196, 50);
  draw(svg, "line", { x1: x(0), x2: x(0), y1: 0, y2: 22, stroke: "var(--muted)", "stroke-dasharray": "2 2" });
  draw(svg, "line", { x1: x(low), x2: x(high), y1: 11, y2: 11, stroke: "currentColor", "stroke-width": 2 });
  draw(svg, "circle", { cx: x(mean), cy: 11, r: 4, fill: "currentColor" });
}

function legendItem(parent, row, text, withLine) {
  const item = parent.appendChild(document.createElement("span"));
  const width = withLine ? 34 : 12;
  const group = series(draw(item, "svg", { width, height: 12 }), row);
  if (withLine) draw(group, "path", { d: `M0,6H${width}` });
  mark(group, row, width / 2, 6, 4);
  item.append(text);
}
