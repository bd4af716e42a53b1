"use strict";
// Text enters the page through textContent alone, so a user's text is never read as markup.

const byId = (id) => document.getElementById(id);
const { axes, timelines } = JSON.parse(byId("data").textContent);
const table = byId("points");
const rows = [...table.tBodies[0].rows]; // in the grid's order
const rowsAtOnce = Number(table.dataset.rowsAtOnce);
const collator = new Intl.Collator("en", { numeric: true });
const format = (number) => number.toLocaleString("en", { maximumFractionDigits: 4 });

// The table.

let sorted = rows;
let limit = rowsAtOnce;

function showRows() {
  const wanted = byId("filter").value.toLowerCase();
  const contains = (cell) => cell.textContent.toLowerCase().includes(wanted);
  const matching = sorted.filter((row) => !wanted || [...row.cells].some(contains));
  const shown = matching.slice(0, limit);
  shown.forEach((row) => (row.hidden = false));
  table.tBodies[0].replaceChildren(...shown);
  byId("count").textContent = `${format(shown.length)} of ${format(rows.length)} shown`;
  byId("more").hidden = shown.length === matching.length;
}

// Numbers come before text, such as null. Empty cells come last in either direction.
function compareCells(one, other, direction) {
  if (!one.text || !other.text) return !one.text - !other.text;
  const kinds = Number.isNaN(one.number) - Number.isNaN(other.number);
  if (kinds) return direction * kinds;
  if (Number.isNaN(one.number)) return direction * collator.compare(one.text, other.text);
  return direction * (one.number - other.number);
}

function sortBy(heading) {
  const direction = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const keyed = sorted.map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, text: cell.textContent, number: Number(cell.dataset.n) };
  });
  sorted = keyed.sort((one, other) => compareCells(one, other, direction)).map(({ row }) => row);
  showRows();
}

// The timeline.

const WIDTH = 1200;
const LEFT = 70;
const RIGHT = 30;
const LANE = 84;
const BAR = 56;

function draw(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function ticksUpTo(end) {
  const decade = 10 ** Math.floor(Math.log10(end / 10));
  const gap = [1, 2, 5, 10].map((times) => times * decade).find((each) => end / each <= 10);
  return Array.from({ length: Math.floor(end / gap) + 1 }, (_, index) => index * gap);
}

function drawLane(svg, timeline, label, base, xOf) {
  const peaks = timeline.peaks[label];
  const top = Math.max(...peaks);
  const bars = peaks.map((peak, bin) => {
    const left = xOf(timeline.start_s[bin]);
    const width = Math.max(xOf(timeline.end_s[bin]) - left, 0.5);
    return `M${left},${base}v${(-BAR * peak) / (top || 1)}h${width}V${base}z`;
  });
  draw(svg, "line", { x1: LEFT, x2: WIDTH - RIGHT, y1: base, y2: base });
  draw(svg, "path", { d: bars.join("") });
  draw(svg, "text", { x: LEFT, y: base - BAR - 6, "font-weight": "bold" }, label);
  draw(svg, "text", { x: LEFT - 6, y: base, "text-anchor": "end" }, "0");
  if (top) draw(svg, "text", { x: LEFT - 6, y: base - BAR + 9, "text-anchor": "end" }, format(top));
}

function drawTimeline(timeline) {
  const labels = Object.keys(timeline.peaks);
  const bottom = LANE * labels.length;
  const end = Math.max(...timeline.end_s, 0.0001);
  const xOf = (seconds) => LEFT + ((WIDTH - LEFT - RIGHT) * seconds) / end;
  const svg = draw(byId("timeline"), "svg", {
    viewBox: `0 0 ${WIDTH} ${bottom + 26}`,
    role: "img",
    "aria-label": "The point's steps over time",
  });
  labels.forEach((label, lane) => drawLane(svg, timeline, label, LANE * (lane + 1), xOf));
  for (const seconds of ticksUpTo(end)) {
    const x = xOf(seconds);
    draw(svg, "line", { x1: x, x2: x, y1: bottom, y2: bottom + 5 });
    draw(svg, "text", { x, y: bottom + 19, "text-anchor": "middle" }, `${format(seconds)} s`);
  }
}

function showSteps(number) {
  const row = rows[number - 1];
  if (!row) return;
  const settings = axes.map((axis, index) => `${axis}=${row.cells[index + 1].textContent}`);
  const timeline = timelines[number - 1];
  byId("point").value = number;
  byId("settings").textContent = settings.join(" ");
  byId("timeline").replaceChildren();
  if (!timeline) {
    byId("resolution").textContent = "This point has no step records that can be read.";
    return;
  }
  const each = timeline.steps_per_bin;
  const bar = each > 1 ? `the highest of ${format(each)} steps in a row` : "one step";
  const records = `points/${row.dataset.point}/steps.npz`;
  byId("resolution").textContent =
    `${format(timeline.steps)} steps, recorded in ${records}. A bar is ${bar}.`;
  drawTimeline(timeline);
}

table.addEventListener("click", ({ target }) => {
  const heading = target.closest("th");
  if (heading) {
    sortBy(heading);
  } else if (target.closest("button")) {
    showSteps(Number(target.textContent));
    byId("steps").scrollIntoView();
  }
});
byId("filter").addEventListener("input", showRows);
byId("point").addEventListener("input", ({ target }) => showSteps(Number(target.value)));
byId("more").addEventListener("click", () => {
  limit += rowsAtOnce;
  showRows();
});

showRows();
showSteps(1 + Math.max(0, rows.findIndex((row) => row.className === "leads")));
