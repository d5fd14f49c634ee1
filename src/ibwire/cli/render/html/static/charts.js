// Draws each figure with uPlot, from the data of page.py's Chart. All of them show the same time range and cursor.

const TIMES = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]];
const addPrefixes = (unit) => [[1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"], [1, ""]].map(([by, p]) => [by, p + unit]);
const findScale = (scales, value) => scales.find(([by]) => Math.abs(value) >= by) ?? scales.at(-1);

const makeFormatter = (scales) => (value) => {
  const [by, unit] = findScale(scales, value);
  return value ? `${Number((value / by).toPrecision(4))} ${unit}` : "0";
};

const FORMATS = {
  "b/s": makeFormatter(addPrefixes("b/s")),
  bytes: makeFormatter(addPrefixes("B")),
  ns: makeFormatter(TIMES),
  share: (value) => `${Number((value * 100).toPrecision(3))}%`,
  count: (value) => value.toLocaleString("en", value < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 1 }),
  psn: (value) => String(value & 0xffffff),
};
const WHOLE_STEPS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();
const FAULT_TONES = ["error", "warning"];
const PALETTE = 12;
const SHORTEST_NS = 20;

// Format a time with enough decimals to tell apart two that differ by `step`.
function formatTime(ns, step, largest = ns) {
  const [by, unit] = findScale(TIMES, largest);
  return `${(ns / by).toFixed(Math.max(0, Math.ceil(Math.log10(by / step) - 1e-9)))} ${unit}`;
}

function readChart(source) {
  const chart = JSON.parse(source.textContent);
  for (const line of chart.lines) {
    let time = 0;
    line.times = line.steps.map((step) => (time += step));
  }
  return chart;
}

// uPlot wants one column of times for all lines. A time appears twice if one line has two points there.
function alignLines(lines) {
  const points = lines.flatMap((line, place) => line.times.map((time, index) => [time, place + 1, line.values[index]]));
  const columns = [[], ...lines.map(() => [])];
  for (const [time, column, value] of points.sort((a, b) => a[0] - b[0])) {
    if (columns[0].at(-1) !== time || columns[column].at(-1) !== undefined) {
      columns.forEach((each, place) => each.push(place ? undefined : time));
    }
    columns[column][columns[0].length - 1] = value;
  }
  return columns.map((column) => column.map((value) => value ?? null));
}

// Return the index of the line's last point at or before the cursor, since lines seldom share times.
function findLastPoint(lines, plot, line, index, time) {
  // uPlot offers the nearest point, but a step holds until the next.
  if (index > 0 && plot.data[0][index] > time && lines.every(({ shape }) => shape === "steps" || shape === "peaks")) index--;
  while (index > 0 && plot.data[line][index] === null) index--;
  return index;
}

function valueRange(unit, low, high) {
  if (unit === "share") return [0, 1.05];
  if (low === null) return [0, 1];
  const margin = Math.max((high - low) * 0.06, 1);
  return unit === "psn" ? [low - margin, high + margin] : [Math.min(low, 0), Math.max(high * 1.08, 1)];
}

// Return the time range that covers several sorted lists of times, with a margin.
function findTimeRange(runs) {
  const ends = runs.flatMap((times) => (times.length ? [times[0], times.at(-1)] : []));
  const [first, last] = [Math.min(...ends), Math.max(...ends)];
  const margin = Math.max((last - first) / 50, SHORTEST_NS);
  return [first - margin, last + margin];
}

const findBusyTimes = ({ times, values }) => times.filter((_, index) => values[index] || values[index - 1]);

const getColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function axisStyle() {
  const grid = { stroke: getColor("rule"), width: 1 };
  return { stroke: getColor("dim"), font: "12px system-ui, sans-serif", grid, ticks: { ...grid, size: 4 } };
}

function seriesOptions(line, place, format) {
  const color = getColor(line.tone ?? `line-${place % PALETTE}`);
  const isPeak = line.shape === "peaks";
  const stroke = isPeak ? `${color}88` : color;
  const joined = line.shape === "line" || line.shape === "steps";
  const points = {
    line: { size: 4, fill: stroke },
    steps: { show: line.values.length === 1, size: 6, fill: stroke },
    peaks: { show: false },
    dots: { show: true, size: line.values.length < 100 ? 6 : 4, width: 0, fill: stroke },
    marks: { show: true, size: 11, width: 2, fill: "transparent" },
  };
  const steps = uPlot.paths.stepped({ align: 1 });
  const paths = { line: uPlot.paths.linear(), steps, peaks: steps };
  return {
    label: line.name,
    stroke,
    fill: isPeak ? `${color}22` : null,
    width: joined ? 1.5 : 1,
    spanGaps: true,
    paths: paths[line.shape] ?? (() => null),
    points: points[line.shape],
    value: (_, value) => (value == null ? "" : format(value)),
  };
}

class Timelines {
  constructor(getKind) {
    const findAll = (selector) => [...document.querySelectorAll(selector)];
    this.figures = findAll("figure.timed").map((element) => new (getKind(element))(element, this));
    this.view = this.whole = findTimeRange(this.figures.flatMap((figure) => figure.runs));
    const draw = () => this.figures.forEach((figure) => figure.draw());
    draw();
    this.outputs = findAll(".shown");
    // A capture may wait for seconds before a millisecond of traffic. If it has jobs, they are what it is read for.
    const jobs = this.figures.filter((figure) => figure.ranks);
    const busy = (jobs.length ? jobs : this.figures).flatMap((figure) => figure.busyRuns);
    this.show(...(busy.some((times) => times.length) ? findTimeRange(busy) : this.whole));
    for (const button of findAll(".zoom-out")) button.addEventListener("click", () => this.zoom(4, (this.view[0] + this.view[1]) / 2));
    for (const button of findAll(".zoom-reset")) button.addEventListener("click", () => this.show(...this.whole));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  }

  get span() {
    return this.view[1] - this.view[0];
  }

  show(from, to) {
    const [first, last] = this.whole;
    const span = Math.min(Math.max(to - from, SHORTEST_NS), last - first);
    const min = Math.min(Math.max(from, first), last - span);
    this.view = [min, min + span];
    for (const output of this.outputs) output.value = `Showing ${FORMATS.ns(span)}`;
    for (const figure of this.figures) figure.plot.setScale("x", { min, max: min + span });
  }

  zoom(factor, about) {
    this.show(...this.view.map((edge) => about + (edge - about) * factor));
  }
}

// What every chart against time does. A kind of figure adds `size`, `draw`, `filter`, and its times as `runs` and `busyRuns`.
class Figure {
  constructor(element, timelines) {
    this.timelines = timelines;
    this.box = element.querySelector(".plot");
    new ResizeObserver(() => requestAnimationFrame(() => this.plot.setSize(this.size))).observe(this.box);
    element.querySelector(".packets")?.addEventListener("click", ({ target }) => {
      const title = `${element.querySelector("h3").textContent}: the ${FORMATS.ns(timelines.span)} shown`;
      offerPackets(title, joinFilters(target.dataset.scope, this.filter, selectTimes(...timelines.view)));
    });
  }

  mount(data, options) {
    this.plot?.destroy();
    this.plot = new uPlot(options, data, this.box);
    this.plot.over.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    this.plot.over.addEventListener("dblclick", () => this.timelines.show(...this.timelines.whole));
  }

  options() {
    const timeLabels = (_, ticks, __, ___, step) => ticks.map((tick) => formatTime(tick, step, ticks.at(-1)));
    // Only the pointer is passed on: `Timelines` does the zooming.
    const sync = { key: "time", scales: ["x", null], filters: { pub: (type) => type === "mousemove", sub: () => true } };
    return {
      ...this.size,
      scales: { x: { time: false, range: () => this.timelines.view } },
      axes: [{ ...axisStyle(), size: 28, space: 110, incrs: WHOLE_STEPS, values: timeLabels }],
      cursor: { y: false, sync, drag: { setScale: false }, bind: { dblclick: () => null } },
      hooks: { setSelect: [() => this.showSelection()] },
    };
  }

  showSelection() {
    const { left, width } = this.plot.select;
    if (width > 2) this.timelines.show(this.plot.posToVal(left, "x"), this.plot.posToVal(left + width, "x"));
    this.plot.setSelect({ width: 0, height: 0 }, false);
  }

  wheel(event) {
    const { timelines } = this;
    const turn = Math.sign(event.deltaY || event.deltaX);
    if (event.ctrlKey || event.metaKey) timelines.zoom(1.4 ** turn, this.plot.posToVal(this.plot.cursor.left, "x"));
    else if (event.shiftKey) timelines.show(...timelines.view.map((edge) => edge + (turn * timelines.span) / 8));
    else return;
    event.preventDefault();
  }
}

class LineFigure extends Figure {
  constructor(element, timelines) {
    super(element, timelines);
    this.charts = [...element.querySelectorAll("script")].map(readChart);
    [this.choice, this.next] = ["select", ".next"].map((part) => element.querySelector(part));
    this.choice.addEventListener("change", () => this.draw());
    this.next.addEventListener("click", () => this.showNextEvent());
  }

  // Marks, CNPs and pauses are low, to fit on one screen with the rate that they explain.
  get size() {
    return { width: this.box.clientWidth, height: { psn: 280, count: 130, share: 130 }[this.unit] ?? 190 };
  }

  get runs() {
    return this.charts.flatMap(({ lines }) => lines.map((line) => line.times));
  }

  get busyRuns() {
    return this.charts.flatMap(({ unit, lines }) => lines.map((line) => (["b/s", "count"].includes(unit) ? findBusyTimes(line) : line.times)));
  }

  draw() {
    const { unit, lines, filter } = this.charts[this.choice.selectedIndex];
    Object.assign(this, { unit, lines, filter });
    this.events = lines.flatMap((line) => (FAULT_TONES.includes(line.tone) ? line.times : [])).sort((a, b) => a - b);
    this.seenUntil = -Infinity;
    this.next.hidden = !this.events.length;
    const options = this.options();
    const format = FORMATS[unit];
    const ticks = { size: 76, space: 22, ...(unit !== "share" && { incrs: WHOLE_STEPS }), values: (_, all) => all.map(format) };
    let color = -1;
    this.mount(alignLines(lines), {
      ...options,
      padding: [8, 36, 0, 0],
      scales: { ...options.scales, y: { range: (_, low, high) => valueRange(unit, low, high) } },
      axes: [...options.axes, { ...axisStyle(), ...ticks }],
      series: [
        { label: "time", value: (_, ns) => (ns == null ? "" : formatTime(ns, Math.max(this.timelines.span / 1e4, 1))) },
        ...lines.map((line) => seriesOptions(line, line.shape === "peaks" ? color : ++color, format)),
      ],
      legend: { markers: { fill: (plot, place) => (lines[place - 1].shape === "marks" ? null : plot.series[place].stroke()) } },
      cursor: { ...options.cursor, dataIdx: (...where) => findLastPoint(lines, ...where) },
    });
  }

  // Zoom to the next error or warning, close enough to tell the packets around it apart.
  showNextEvent() {
    const time = this.events.find((each) => each > this.seenUntil) ?? this.events[0];
    const distances = this.plot.data[0].map((other) => Math.abs(other - time)).sort((a, b) => a - b);
    const reach = Math.max(distances[Math.min(80, distances.length >> 2)] * 1.2, 1000);
    this.timelines.show(time - reach, time + reach);
    this.seenUntil = time + reach;
  }
}
