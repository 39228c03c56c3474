"use strict";

const PALETTE = ["#2f74d0", "#e07b12", "#1a9c6b", "#c9479a", "#8461d6", "#b39500", "#12a3b8", "#d6453d", "#8a6a4f", "#6b9e1f"];
const DASHES = ["none", "5 3", "1.5 3"];
const RADIUS = 6;
const colourOf = (place) => (place === undefined ? "var(--muted)" : PALETTE[place % PALETTE.length]);
const roundOf = (place = 0) => Math.floor(place / PALETTE.length) % DASHES.length;
const signed = (value) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(2);
const extent = (values) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);

function add(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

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

function canvas(parent, height, label) {
  const width = parent.clientWidth;
  return [draw(parent, "svg", { width: "100%", viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": label }), width];
}

function xAxis(svg, x, title, middle, top, bottom) {
  for (const tick of x.ticks) {
    draw(svg, "line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom });
    draw(svg, "text", { x: x(tick), y: bottom + 16, "text-anchor": "middle" }, tick);
  }
  draw(svg, "text", { x: middle, y: bottom + 34, "text-anchor": "middle" }, title);
}

function axes(parent, plot, height) {
  const [svg, width] = canvas(parent, height, `${plot.y} against ${plot.x}`);
  const [left, right, top, bottom] = [40, width - 14, 30, height - 40];
  const [xs, ys] = [0, 1].map((axis) => plot.series.flatMap((one) => one.points.map((point) => point[axis])));
  const [x, y] = [scale(xs, left, right, 50, xs.every(Number.isInteger) ? 1 : 0), scale(ys, bottom, top, 30)];
  xAxis(svg, x, plot.x, (left + right) / 2, top, bottom);
  for (const tick of y.ticks) {
    draw(svg, "line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) });
    draw(svg, "text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, tick);
  }
  draw(svg, "text", { x: 0, y: 18 }, plot.y);
  return { svg, x, y, within: ([px, py]) => px >= left && px <= right + RADIUS && py >= top - RADIUS && py <= bottom };
}

// `one` is { place, id, name }; `reading` is what hovering or focusing it says.
function series(svg, one, reading) {
  const group = draw(svg, "g", { class: "series", style: `--colour:${colourOf(one.place)}` });
  if (one.id) group.dataset.row = one.id;
  if (reading) {
    draw(group, "title", {}, `${one.name}: ${reading}`);
    group.setAttribute("tabindex", 0);
    group.setAttribute("role", "img");
  }
  return group;
}

function mark(group, one, [x, y], r) {
  const turn = `rotate(${roundOf(one.place) === 2 ? 45 : 0} ${x} ${y})`;
  if (roundOf(one.place)) draw(group, "rect", { class: "mark", x: x - 0.8 * r, y: y - 0.8 * r, width: 1.6 * r, height: 1.6 * r, transform: turn });
  else draw(group, "circle", { class: "mark", cx: x, cy: y, r });
}

// The nearest spot, along a spiral, that no other mark covers.
function freeSpot([x, y], taken, within) {
  for (let turn = 0; turn < 600; turn++) {
    const reach = turn && 2 * RADIUS + 3 * Math.sqrt(turn);
    const spot = [x + reach * Math.cos(2.4 * turn), y + reach * Math.sin(2.4 * turn)].map((v) => +v.toFixed(1));
    if (within(spot) && taken.every(([tx, ty]) => Math.hypot(tx - spot[0], ty - spot[1]) > 2 * RADIUS + 1)) return spot;
  }
  return [x, y];
}

const PLOTS = {
  points(parent, plot) {
    const { svg, x, y, within } = axes(parent, plot, 340);
    const taken = [];
    for (const one of plot.series) {
      const [[clean, robust]] = one.points;
      const spot = freeSpot([x(clean), y(robust)], taken, within);
      const group = series(svg, one, `clean ${clean.toFixed(2)}, robust ${robust.toFixed(2)}`);
      if (spot[0] !== x(clean) || spot[1] !== y(robust)) draw(group, "path", { class: "tether", d: `M${x(clean)},${y(robust)}L${spot}` });
      mark(group, one, spot, RADIUS);
      taken.push(spot);
    }
  },

  lines(parent, plot, height = 340) {
    const { svg, x, y } = axes(parent, plot, height);
    for (const one of plot.series) {
      const peak = one.points.reduce((a, b) => (b[1] > a[1] ? b : a));
      const last = one.points.at(-1);
      const group = series(svg, one, `highest ${peak[1]} at ${+peak[0].toPrecision(4)}, ${last[1]} at ${+last[0].toPrecision(4)}`);
      const d = "M" + one.points.map((point) => `${x(point[0])},${y(point[1])}`).join("L");
      draw(group, "path", { d, "stroke-dasharray": DASHES[roundOf(one.place)] });
      if (one.points.length === 1) mark(group, one, [x(last[0]), y(last[1])], 4);
    }
  },

  // Names stand beside their intervals, or above them where the screen is narrow.
  intervals(parent, plot) {
    const narrow = parent.clientWidth < 560;
    const pitch = narrow ? 34 : 24;
    const bottom = 8 + pitch * plot.series.length;
    const [svg, width] = canvas(parent, bottom + 40, plot.title);
    const left = narrow ? 12 : Math.min(width / 2, 16 + 7.5 * Math.max(...plot.series.map((one) => one.name.length)));
    const x = scale([0, ...plot.series.flatMap((one) => one.points[0])], left, width - 14, 50);
    xAxis(svg, x, plot.x, (left + width) / 2, 0, bottom);
    draw(svg, "line", { class: "zero", x1: x(0), x2: x(0), y1: 0, y2: bottom });
    plot.series.forEach((one, index) => {
      const [mean, low, high] = one.points[0];
      const y = pitch * (index + 1) - 6;
      const group = series(svg, one, `${signed(mean)} (${signed(low)} to ${signed(high)})`);
      draw(group, "text", { x: 0, y: narrow ? y - 10 : y + 4 }, one.name);
      draw(group, "line", { x1: x(low), x2: x(high), y1: y, y2: y });
      mark(group, one, [x(mean), y], 5);
    });
  },
};

function legendItem(parent, one) {
  const item = add(parent, "span");
  item.dataset.row = one.id;
  const group = series(draw(item, "svg", { width: 30, height: 12 }), { place: one.place });
  draw(group, "path", { d: "M0,6H30", "stroke-dasharray": DASHES[roundOf(one.place)] });
  mark(group, one, [15, 6], 5);
  item.append(one.name);
}
