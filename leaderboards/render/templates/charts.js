"use strict";
// Draws the plots that chart.py describes. Limits, ticks and styles all come from there.

const LINE_WIDTH = 1.6;
const MARK_RADIUS = { mark: 6, dot: 3, cross: 5 };
const MARGIN = { left: 42, right: 16, top: 30, bottom: 40 };

function add(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function draw(parent, tag, attributes, text = "") {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Returns the function that maps an axis's values to the pixels from `start` to `end`.
function scale(axis, start, end) {
  return (value) => +(start + ((value - axis.low) / (axis.high - axis.low)) * (end - start)).toFixed(1);
}

// Returns the outline of a mark, dot or cross, as the text of an SVG path.
function outline(kind, { corners, angle }, [x, y]) {
  const radius = MARK_RADIUS[kind];
  if (kind === "cross") return `M${x - radius},${y - radius}l${2 * radius},${2 * radius}m0,${-2 * radius}l${-2 * radius},${2 * radius}`;
  const corner = (_, index) => {
    const turn = 2 * Math.PI * (index / corners + angle / 360);
    return [x - radius * Math.sin(turn), y - radius * Math.cos(turn)].map((value) => value.toFixed(1));
  };
  return `M${Array.from({ length: corners }, corner).join("L")}Z`;
}

// Draws a series. Its group keeps `targets`: the segments that can be pointed at, with a reading at each end.
function drawSeries(svg, series, x, y, readingOf) {
  const group = draw(svg, "g", { class: "series", style: `--colour:${series.style.colour}` });
  if (series.row) group.dataset.row = series.row;
  group.targets = [];
  for (const { kind, points, readings } of series.shapes) {
    const pixels = points.map((point) => [x(point[0]), y(point[1])]);
    const d = kind in MARK_RADIUS ? pixels.map((at) => outline(kind, series.style, at)).join("") : `M${pixels.join("L")}`;
    const path = draw(group, "path", { class: kind, d });
    if (kind === "line") path.setAttribute("stroke-dasharray", series.style.dashes.map((length) => length * LINE_WIDTH).join(" "));
    if (kind === "band" || kind === "bar" || !readingOf) continue;
    const spots = pixels.map((at, index) => ({ at, reading: `${series.name}: ${readings[index] ?? readingOf(points[index])}` }));
    group.targets.push(...spots.map((spot, index) => [spot, (kind === "line" && spots[index + 1]) || spot]));
  }
  if (group.targets.length) Object.assign(group, { tabIndex: 0, role: "img", ariaLabel: group.targets[0][0].reading });
}

// Draws the vertical grid down to `bottom`, and with `labelled` the ticks and the axis's label below that.
function drawXAxis(svg, axis, x, top, bottom, labelled) {
  for (const [value, text] of axis.ticks) {
    draw(svg, "line", { class: "grid", x1: x(value), x2: x(value), y1: top, y2: bottom });
    if (labelled) draw(svg, "text", { x: x(value), y: bottom + 16, "text-anchor": "middle" }, text);
  }
  if (labelled) draw(svg, "text", { x: (x(axis.low) + x(axis.high)) / 2, y: bottom + 34, "text-anchor": "middle" }, axis.label);
}

function drawPanel(box, panel, height) {
  const width = box.clientWidth;
  const svg = draw(box, "svg", { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": `${panel.y.label} against ${panel.x.label}` });
  const x = scale(panel.x, MARGIN.left, width - MARGIN.right);
  const y = scale(panel.y, height - MARGIN.bottom, MARGIN.top);
  drawXAxis(svg, panel.x, x, MARGIN.top, height - MARGIN.bottom, true);
  for (const [value, text] of panel.y.ticks) {
    draw(svg, "line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) });
    draw(svg, "text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, text);
  }
  draw(svg, "text", { x: 0, y: 18, class: "title" }, panel.title || panel.y.label);
  const readingOf = ([across, up]) => `${up} at ${panel.x.label.toLowerCase()} ${+across.toPrecision(4)}`;
  for (const series of panel.series) drawSeries(svg, series, x, y, readingOf);
  add(box, "p", { className: "readout", hidden: true });
}

// Names and labels are ordinary text, so the browser wraps them where the screen is narrow.
function drawIntervals(box, panel) {
  const strips = [...panel.series, null].map((series) => {
    const line = add(box, "div", { className: "interval" });
    add(line, "b", { textContent: series?.name ?? "" });
    const strip = add(line, "div");
    add(line, "span", { textContent: series?.label ?? "" });
    return [series, strip];
  });
  const width = strips[0][1].clientWidth;
  const x = scale(panel.x, MARGIN.right, width - MARGIN.right);
  const height = 24;
  for (const [series, strip] of strips) {
    const svg = draw(strip, "svg", { viewBox: `0 0 ${width} ${series ? height : MARGIN.bottom}`, "aria-hidden": true });
    drawXAxis(svg, panel.x, x, 0, series ? height : 0, !series);
    if (!series) continue;
    draw(svg, "rect", { class: "gap", x: x(-panel.gap), width: x(panel.gap) - x(-panel.gap), height });
    draw(svg, "line", { class: "zero", x1: x(0), x2: x(0), y2: height });
    drawSeries(svg, series, x, () => height / 2);
  }
}

function drawLegend(figure, panels) {
  const legend = add(figure, "p", { className: "legend" });
  const byName = new Map(panels.flatMap((panel) => panel.series).map((series) => [series.name, series]));
  for (const series of byName.values()) {
    const item = add(legend, "span");
    if (series.row) item.dataset.row = series.row;
    const shapes = [{ kind: "line", points: [[0, 7], [30, 7]] }, { kind: "mark", points: [[15, 7]] }];
    drawSeries(draw(item, "svg", { width: 30, height: 14 }), { style: series.style, shapes }, Number, Number);
    item.append(series.name);
  }
}

// Appends a figure with those of a plot's series that `keep` accepts, if there are any.
function drawPlot(area, plot, keep = () => true) {
  const panels = (plot?.panels ?? []).map((panel) => ({ ...panel, series: panel.series.filter(keep) })).filter((panel) => panel.series.length);
  if (!panels.length) return;
  const [{ y, title }] = panels;
  const layout = !y ? "intervals" : plot.panels.length > 1 ? "panelled" : "single";
  const figure = add(area, "figure", { className: layout });
  if (plot.title) add(figure, "h3", { textContent: plot.title });
  const grid = add(figure, "div", { className: "panels" });
  const boxes = panels.map(() => add(grid, "div")); // A box has its final width only once all of them are there.
  panels.forEach((panel, index) => (y ? drawPanel(boxes[index], panel, layout === "single" ? 340 : 240) : drawIntervals(boxes[index], panel)));
  if (y) drawLegend(figure, panels);
  const caption = add(figure, "figcaption", { textContent: title ? `Vertical axes: ${y.label}. ${plot.caption} ` : `${plot.caption} ` });
  if (plot.file) add(caption, "a", { href: plot.file, textContent: "PDF" });
}

// Returns how far a point is from a segment, and the reading at the segment's nearer end.
function measure([start, end], x, y) {
  const [[startX, startY], [endX, endY]] = [start.at, end.at];
  const [across, down] = [endX - startX, endY - startY];
  const projected = ((x - startX) * across + (y - startY) * down) / (across ** 2 + down ** 2) || 0;
  const share = Math.min(Math.max(projected, 0), 1);
  return { distance: Math.hypot(startX + share * across - x, startY + share * down - y), spot: share < 0.5 ? start : end };
}

// Returns what lies nearest to the pointer: one series, or several that cover each other there.
function nearestSpots(svg, clientX, clientY) {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
  const nearer = (first, second) => (second.distance < first.distance ? second : first);
  const groups = [...svg.querySelectorAll(".series")].filter((group) => group.targets.length);
  const found = groups.map((group) => ({ group, ...group.targets.map((target) => measure(target, x, y)).reduce(nearer) }));
  const least = Math.min(...found.map((one) => one.distance));
  return found.filter((one) => one.distance === least);
}

// Shows the readings inside their own panel, above the spot so that a finger does not cover them.
function showReadings(found) {
  const svg = found[0].group.ownerSVGElement;
  const readout = svg.parentNode.querySelector(".readout");
  readout.textContent = found.map((one) => one.spot.reading).join("\n");
  readout.style.bottom = `${100 * (1 - (found[0].spot.at[1] - 24) / svg.viewBox.baseVal.height)}%`;
  readout.hidden = false;
}
