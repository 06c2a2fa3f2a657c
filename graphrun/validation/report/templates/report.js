"use strict";

const $ = (selector) => document.querySelector(selector);
const PAGE_SIZE = 50;
const NO_SIZE = -1;
const ERRORS = ["own", "accumulated", "effect"];

const nodes = JSON.parse($("#rows").textContent);
nodes.forEach((node, at) => {
  for (const key of ERRORS) if (node[key] === NO_SIZE) node[key] = Infinity;
  node.at = at;
  node.readers = [];
  node.within = nodes[node.within]?.name ?? "";
  node.words = [node.name, node.op, node.output, node.status, node.reason, node.within]
    .join(" ")
    .toLowerCase();
});
for (const node of nodes) for (const source of node.sources) nodes[source].readers.push(node.at);
const columns = [...document.querySelectorAll("#nodes th button")];

function amount(error) {
  if (error === null) return "-";
  if (error === Infinity) return "shape";
  if (error >= 1e-4) return `${Number((100 * error).toPrecision(2))}%`;
  return error ? error.toExponential(1) : "0";
}

// Names come from the model's file, so they only ever enter the page as text.
function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// The table holds one page at a time, however large the graph is.
const view = { key: "at", descending: false, page: 0, chosen: null, nodes };

function selectNodes() {
  const words = $("#search").value.toLowerCase().split(/\s+/);
  const status = $("#status").value;
  const hasStatus = (node) => (status === "finding" ? node.finding : node.status === status);
  const value = (node) => node[view.key] ?? -1;
  const order = (a, b) => (value(a) > value(b)) - (value(a) < value(b));
  const isShown = (node) => $("#constants").checked || !node.constant || node.finding;
  view.nodes = nodes
    .filter(isShown)
    .filter((node) => (!status || hasStatus(node)) && words.every((w) => node.words.includes(w)))
    .sort((a, b) => (view.descending ? order(b, a) : order(a, b)));
  showPage(0);
}

function showPage(page) {
  view.page = page;
  const first = page * PAGE_SIZE;
  const shown = view.nodes.slice(first, first + PAGE_SIZE);
  const total = view.nodes.length.toLocaleString("en");
  $("#nodes tbody").replaceChildren();
  shown.forEach(addRow);
  $("#count").textContent = shown.length
    ? `${first + 1} to ${first + shown.length} of ${total}`
    : "No node matches.";
  $("#previous").disabled = page === 0;
  $("#next").disabled = first + PAGE_SIZE >= view.nodes.length;
}

function addRow(node) {
  const row = add($("#nodes tbody"), "tr");
  row.classList.toggle("blamed", node.finding > 0);
  row.classList.toggle("chosen", node === view.chosen);
  row.onclick = () => {
    view.chosen = node === view.chosen ? null : node;
    showPage(view.page);
    $("#nodes .chosen button")?.focus();
  };
  add(row, "td", { class: "right" }, node.at + 1);
  const name = add(row, "td");
  add(name, "button", { "aria-expanded": node === view.chosen }, node.name);
  if (node.within) add(name, "small", {}, `in ${node.within}`);
  add(row, "td", {}, node.op);
  add(row, "td", {}, node.output);
  for (const { dataset: { key } } of columns) {
    if (ERRORS.includes(key)) add(row, "td", { class: "right" }, amount(node[key]));
  }
  const cell = add(row, "td", { class: node.status.startsWith("not") ? "muted" : node.status });
  cell.textContent = node.status;
  if (node.finding) {
    const link = add(cell, "a", { href: `#finding-${node.finding}` }, `finding ${node.finding}`);
    link.onclick = jump;
  }
  if (node === view.chosen) addDetails(node);
}

function addDetails(node) {
  const row = add($("#nodes tbody"), "tr", { class: "details" });
  const list = add(add(row, "td", { colspan: columns.length }), "dl");
  const entry = (title, items, show) => {
    if (!items.length) return;
    add(list, "dt", {}, title);
    const place = add(list, "dd");
    for (const item of items) show(add(place, "div"), item);
  };
  const pair = (place, [name, text]) => add(place, "code", {}, `${name}: ${text}`);
  const link = (place, at) => {
    add(place, "button", {}, `${nodes[at].name} (${nodes[at].op})`).onclick = () => reveal(nodes[at]);
  };
  entry("Result", node.reason ? [node.reason] : [], (place, reason) => place.append(reason));
  entry("Inputs", node.inputs, pair);
  entry("Attributes", node.attributes, pair);
  entry("Reads from", node.sources, link);
  entry("Read by", node.readers.slice(0, PAGE_SIZE), link);
}

// In a notebook's frame, the link itself would load the notebook.
function jump(event) {
  $(event.target.getAttribute("href")).scrollIntoView();
  event.stopPropagation();
  event.preventDefault();
}

function sortBy(button) {
  const { key } = button.dataset;
  view.descending = key === view.key ? !view.descending : ERRORS.includes(key);
  view.key = key;
  $("#nodes th[aria-sort]")?.removeAttribute("aria-sort");
  button.parentElement.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
  selectNodes();
}

function reveal(node) {
  $("#search").value = $("#status").value = "";
  $("#constants").checked ||= node.constant;
  view.chosen = node;
  selectNodes();
  showPage(Math.floor(view.nodes.indexOf(node) / PAGE_SIZE));
  $("#nodes .chosen").scrollIntoView({ block: "center" });
}

// The plot is a few long paths, not an element for each node. Zero has a line below the log scale.
const hasError = (node) => node.own !== null || node.accumulated !== null;
const measured = nodes.filter((node) => (hasError(node) && !node.constant) || node.finding);
// A fault that shows only in a run of the whole model is marked on that run's line.
const wholeRun = $("#chart").dataset.run;
const blame = wholeRun ? "accumulated" : "own";

function plotScales(width, height) {
  const [left, right, top, bottom] = [52, width - 12, 10, height - 24];
  const errors = measured.flatMap((node) => [node.own, node.accumulated]);
  const powers = errors.filter((error) => error > 0).map((error) => Math.log10(Math.min(error, 2)));
  const low = Math.max(-18, Math.floor(powers.reduce((a, b) => Math.min(a, b), -3)));
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), low + 2));
  const power = (error) => Math.min(Math.max(Math.log10(error), low), high);
  return {
    left, right, top, bottom, low, high,
    x: (node) => left + ((right - left) * (node.at + 0.5)) / nodes.length,
    y: (error) =>
      error ? top + ((bottom - 20 - top) * (high - power(error))) / (high - low) : bottom,
  };
}

function drawAxes(svg, { left, right, bottom, low, high, x, y }) {
  const step = Math.ceil((high - low) / 7);
  const levels = [0];
  for (let power = high; power >= low; power -= step) levels.push(Number(`1e${power}`));
  for (const level of levels) {
    const label = amount(level).replace(".0e", "e");
    add(svg, "path", { class: "grid", d: `M${left} ${y(level)}H${right}` });
    add(svg, "text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, label);
  }
  const rough = Math.max(1, (nodes.length * 90) / (right - left));
  const unit = 10 ** Math.floor(Math.log10(rough));
  const stride = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
  for (let count = stride; count <= nodes.length; count += stride) {
    const place = { x: x(nodes[count - 1]), y: bottom + 19, "text-anchor": "middle" };
    add(svg, "text", place, count.toLocaleString("en"));
  }
  add(svg, "text", { x: left - 8, y: bottom + 19, "text-anchor": "end" }, "node");
}

function drawPlot() {
  if ($("#chart").hidden) return;
  const svg = $("#plot svg");
  const { width, height } = svg.getBoundingClientRect();
  const scales = plotScales(width, height);
  const { x, y, top, bottom } = scales;
  svg.replaceChildren();
  drawAxes(svg, scales);

  const point = (node, error) => `${x(node).toFixed(1)} ${y(error).toFixed(1)}`;
  const dots = (some, key) =>
    some.map((node) => (node[key] === null ? "" : `M${point(node, node[key])}h0`)).join("");
  const vertical = (node) => `M${x(node)} ${top}V${bottom}`;
  const blamed = measured.filter((node) => node.finding);
  // Shapes and constants are exact. The line skips them, unless they go on for long.
  const carriers = measured.filter((node) => node.accumulated);
  const longestGap = wholeRun ? Infinity : Math.max(3, nodes.length / 20);
  const line = carriers.map((node, at) => {
    const isJoined = at && node.at - carriers[at - 1].at <= longestGap;
    return (isJoined ? "L" : "M") + point(node, node.accumulated);
  });
  add(svg, "path", { class: "band", d: blamed.slice(0, 40).map(vertical).join("") });
  add(svg, "path", { class: "accumulated", d: line.join("") });
  add(svg, "path", { class: "own", d: dots(measured, "own"), "stroke-width": nodes.length > 400 ? 3 : 6 });
  add(svg, "path", { class: "blamed", d: dots(blamed, blame) });
  followPointer(svg, add(svg, "path", { class: "cursor" }), scales, vertical);
}

function followPointer(svg, cursor, { x, y, right }, vertical) {
  const tip = $("#tip");
  const nearest = (event) => {
    const gap = (node) => Math.hypot(x(node) - event.offsetX, (y(node[blame] ?? node.own) - event.offsetY) / 4);
    return measured.reduce((best, node) => (gap(node) < gap(best) ? node : best));
  };
  svg.onclick = (event) => reveal(nearest(event));
  svg.onpointermove = (event) => {
    const node = nearest(event);
    const known = ERRORS.filter((key) => node[key] !== null);
    const errors = known.map((key) => `${key} ${amount(node[key])}`).join(", ");
    const isLeft = x(node) < right / 2;
    cursor.setAttribute("d", vertical(node));
    tip.textContent = `${node.name} (${node.op})\n${errors}`;
    tip.style.left = isLeft ? `${x(node) + 10}px` : "";
    tip.style.right = isLeft ? "" : `${right + 22 - x(node)}px`;
    tip.hidden = false;
  };
  svg.onpointerleave = () => {
    cursor.removeAttribute("d");
    tip.hidden = true;
  };
}

$("#search").oninput = $("#status").onchange = $("#constants").onchange = selectNodes;
$("#previous").onclick = () => showPage(view.page - 1);
$("#next").onclick = () => showPage(view.page + 1);
for (const button of columns) button.onclick = () => sortBy(button);
for (const link of document.querySelectorAll(".remedy a")) link.onclick = jump;
for (const box of document.querySelectorAll(".box")) {
  box.onclick = () => reveal(nodes[box.dataset.row]);
}
selectNodes();
$("#chart").hidden = measured.length < 2 || measured.every((node) => node[blame] === null);
drawPlot();
addEventListener("resize", drawPlot);
