"use strict";
// Pictures and charts. Text reaches the page only as text nodes and attribute values, never as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// By the characters of a picture's cells. Any other is left clear.
const ERROR_COLOURS = {
  1: "#fbd976", 2: "#fbc25a", 3: "#f9a648", 4: "#f58940", 5: "#ec6a3c",
  6: "#de4c3b", 7: "#ca323b", 8: "#b0203c", 9: "#96163c", x: "#a64df0",
};
const SEEN = "#7d9fe0";
const ASKED_COLOURS = { 1: SEEN, "-": SEEN };
const OBSERVED_COLOURS = { 1: SEEN, "+": "#e0303e", "-": "#f5b324" };
const KEYS = {
  error: [[ERROR_COLOURS[1], "2×"], [ERROR_COLOURS[9], "512× limit"], [ERROR_COLOURS.x, "NaN, ∞"]],
  mask: [[SEEN, "visible"], [OBSERVED_COLOURS["+"], "seen, should be hidden"], [OBSERVED_COLOURS["-"], "missed"]],
};

function panel(title, rows, colours) {
  const canvas = html("canvas", { width: rows[0].length, height: rows.length, role: "img", "aria-label": title });
  const context = canvas.getContext("2d");
  rows.forEach((row, y) => [...row].forEach((cell, x) => {
    if (!colours[cell]) return;
    context.fillStyle = colours[cell];
    context.fillRect(x, y, 1, 1);
  }));
  return html("figure", {}, html("figcaption", {}, title), canvas);
}

function drawPicture(node) {
  const { kind, title, cells, axes } = node.dataset;
  const rows = cells.split(" ");
  const panels = kind === "mask"
    ? [panel("expected", rows, ASKED_COLOURS), panel("observed", rows, OBSERVED_COLOURS)]
    : [panel(title, rows, ERROR_COLOURS)];
  const key = KEYS[kind].flatMap(([colour, text]) => [html("i", { class: "swatch", style: `background:${colour}` }), text]);
  const caption = kind === "mask" ? `${title}: ${axes}` : axes;
  node.replaceChildren(html("div", { class: "panels" }, ...panels), html("div", {}, caption), html("div", {}, ...key));
}

const CHART = { width: 280, height: 180, left: 40, right: 14, top: 10, bottom: 32, ticks: 5 };

// A map from logarithms to pixels, and whole logarithms to label.
function logAxis(logs, from, to) {
  const low = Math.floor(Math.min(...logs));
  const high = Math.max(low + 1, Math.ceil(Math.max(...logs)));
  const ticks = [];
  for (let tick = low; tick <= high; tick += Math.ceil((high - low) / CHART.ticks)) ticks.push(tick);
  return { ticks, at: (log) => from + ((log - low) / (high - low)) * (to - from) };
}

function drawCurve({ tensor, values, points }) {
  const caption = html("figcaption", {}, tensor, html("small", {}, ` · ${values}`));
  const errors = points.flatMap((point) => [point.error, point.pytorch, point.failing]).filter((error) => error > 0);
  if (!errors.length) return html("figure", { class: "card" }, caption, html("p", { class: "aside" }, "No error."));
  const { width, height, left, right, top, bottom } = CHART;
  const x = logAxis(points.map((point) => Math.log2(point.length)), left + 6, width - right);
  const y = logAxis(errors.map(Math.log10), height - bottom, top);
  const place = (point, name) => [x.at(Math.log2(point.length)), y.at(Math.log10(point[name]))];
  const tip = (point, name) => svg("title", {}, `${point[name]} at up to ${point.length} keys (${point.cases} cases)`);

  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Error of ${tensor}` });
  for (const tick of y.ticks) {
    chart.append(
      svg("line", { class: "grid", x1: left, x2: width - right, y1: y.at(tick), y2: y.at(tick) }),
      svg("text", { x: left - 5, y: y.at(tick) + 3, "text-anchor": "end" }, `1e${tick}`),
    );
  }
  for (const tick of x.ticks) {
    const label = tick < 10 ? 2 ** tick : `${2 ** (tick - 10)}k`;
    chart.append(svg("text", { x: x.at(tick), y: height - bottom + 14, "text-anchor": "middle" }, label));
  }
  chart.append(svg("text", { x: (left + width - right) / 2, y: height - 4, "text-anchor": "middle" }, "keys"));
  for (const [name, line] of [["pytorch", "pytorch"], ["error", "kernel"]]) {
    const drawn = points.filter((point) => point[name] > 0);
    chart.append(svg("polyline", { class: line, points: drawn.map((point) => place(point, name)).join(" ") }));
    for (const point of drawn) {
      const [cx, cy] = place(point, name);
      chart.append(svg("circle", { class: line, cx, cy, r: 2.6 }, tip(point, name)));
    }
  }
  for (const point of points.filter((each) => each.failing > 0)) {
    const [cx, cy] = place(point, "failing");
    chart.append(svg("text", { class: "failing", x: cx, y: cy + 5, "text-anchor": "middle" }, "×", tip(point, "failing")));
  }
  return html("figure", { class: "card" }, caption, chart);
}
