// Draws a job's ranks against time, from the data of jobs.py. uPlot has the axes, the cursor and the zoom.

// A state is drawn over those before it, and at least so many pixels wide and high, so that a fault is never lost.
const STATES = [
  { name: "sending", tone: "sending", least: 1 },
  { name: "late", tone: "late", least: 3 },
  { name: "hung", tone: "error", least: 5 },
];
const LABEL_HEIGHT = 15;

// Return as many of the items as stay `gap` apart. Earlier ones have the first claim.
function spaceOut(items, getPosition, gap) {
  const kept = [];
  for (const item of items) {
    if (kept.findLast((other) => Math.abs(getPosition(item) - getPosition(other)) < gap) === undefined) kept.push(item);
  }
  return kept;
}

const shorten = (text, most) => (text.length > most ? `${text.slice(0, most - 13)}…${text.slice(-12)}` : text);

class RankFigure extends Figure {
  constructor(element, timelines) {
    super(element, timelines);
    Object.assign(this, JSON.parse(element.querySelector("script").textContent));
    this.spans = this.ranks.flatMap((rank, row) => {
      let end = 0;
      return rank.spans.map(([gap, length, state]) => ({ row, start: end + gap, end: (end += gap + length), state: STATES[state] }));
    });
    this.spans.sort((a, b) => a.state.least - b.state.least);
    this.rowHeight = Math.min(Math.max(Math.floor(520 / this.ranks.length), 2), 26);
    this.tip = element.querySelector(".tip");
  }

  get size() {
    return { width: this.box.clientWidth, height: this.ranks.length * this.rowHeight + 56 };
  }

  get runs() {
    return [[...Float64Array.from(this.spans.flatMap(({ start, end }) => [start, end])).sort()]];
  }

  // A hang may last a thousand times as long as the work before it, so only its beginning counts.
  get busyRuns() {
    const [[first]] = this.runs;
    const getEnd = ({ start, end, state }) => (state.name === "hung" ? Math.min(end, start + (start - first) / 3) : end);
    return [[first, this.spans.reduce((last, span) => Math.max(last, getEnd(span)), first)]];
  }

  draw() {
    const { ranks } = this;
    const options = this.options();
    const bare = { ...axisStyle(), grid: { show: false }, ticks: { show: false } };
    const rows = [...ranks.keys()];
    const fit = (some) => spaceOut(some, (row) => row * this.rowHeight, LABEL_HEIGHT);
    const faulty = fit(rows.filter((row) => ranks[row].fault));
    const letters = Math.max(Math.min(this.box.clientWidth / 28, 48), 22);
    const ruler = new OffscreenCanvas(1, 1).getContext("2d");
    ruler.font = bare.font;
    const labelRows = (some, getLabel) => ({
      ...bare,
      scale: "y",
      size: Math.ceil(Math.max(24, ...some.map((row) => ruler.measureText(getLabel(row)).width))) + 12,
      splits: () => some,
      values: () => some.map(getLabel),
    });
    this.mount([this.timelines.whole, [null, null]], {
      ...options,
      padding: [0, 0, 0, 0],
      scales: { ...options.scales, y: { dir: -1, range: () => [-0.5, ranks.length - 0.5] } },
      axes: [
        { ...options.axes[0], grid: { show: false } },
        labelRows(fit([...faulty, ...rows]), (row) => shorten(ranks[row].name, letters)),
        { ...labelRows(faulty, (row) => `◀ ${ranks[row].fault}`), side: 1, stroke: getColor("error") },
        { ...axisStyle(), ...this.stepAxis() },
      ],
      series: [{}, {}],
      legend: { show: false },
      hooks: { ...options.hooks, draw: [() => this.drawSpans()], setCursor: [() => this.explain()] },
    });
    this.plot.over.append(this.tip);
  }

  stepAxis() {
    const fit = (plot, times, gap) => spaceOut(times, (time) => plot.valToPos(time, "x"), gap);
    return {
      scale: "x",
      side: 0,
      size: 28,
      ticks: { stroke: getColor("dim"), width: 1, size: 5 },
      splits: (plot, _, from, to) => fit(plot, this.starts.filter((time) => from <= time && time <= to), 6),
      values: (plot, times) => {
        const named = fit(plot, times, 80);
        return times.map((time) => (named.includes(time) ? `step ${this.starts.indexOf(time) * this.stride + 1}` : ""));
      },
    };
  }

  drawSpans() {
    const { plot } = this;
    const { ctx, bbox } = plot;
    const [from, to] = this.timelines.view;
    const pitch = bbox.height / this.ranks.length;
    const colors = new Map(STATES.map((state) => [state, getColor(state.tone)]));
    const fill = (row, left, width, height) =>
      ctx.fillRect(Math.round(left), Math.round(bbox.top + (row + 0.5) * pitch - height / 2), Math.round(width), Math.round(height));
    ctx.save();
    ctx.fillStyle = `${getColor("error")}22`;
    this.ranks.forEach(({ fault }, row) => fault && fill(row, bbox.left, bbox.width, pitch));
    for (const { row, start, end, state } of this.spans) {
      if (end < from || start > to) continue;
      const [left, right] = [Math.max(start, from), Math.min(end, to)].map((time) => plot.valToPos(time, "x", true));
      const least = state.least * devicePixelRatio;
      ctx.fillStyle = colors.get(state);
      fill(row, left, Math.max(right - left, least), Math.max(this.rowHeight < 5 ? pitch : Math.floor(pitch * 0.7), least));
    }
    ctx.restore();
  }

  // Say what is under the pointer. Of spans too thin to tell apart, the worst is meant.
  explain() {
    const { plot, tip } = this;
    const { left, top } = plot.cursor;
    tip.hidden = left < 0 || !plot.over.matches(":hover");
    if (tip.hidden) return;
    const [time, place] = [plot.posToVal(left, "x"), plot.posToVal(top, "y")];
    const row = Math.min(Math.max(Math.round(place), 0), this.ranks.length - 1);
    const pixel = this.timelines.span / plot.over.clientWidth;
    const isNear = ({ start, end, state, row: own }) =>
      (own === row || Math.abs(own - place) * this.rowHeight <= state.least / 2) &&
      start - pixel <= time && time <= Math.max(end, start + (state.least + 1) * pixel);
    const span = this.spans.findLast(isNear);
    const { name, isObserved } = this.ranks[span?.row ?? row];
    const doing = span
      ? `${span.state.name} for ${FORMATS.ns(span.end - span.start)}, from ${formatTime(span.start, Math.max(pixel, 1))}`
      : isObserved ? "waiting or idle" : "the capture has only a part of its traffic";
    tip.textContent = `${name}\n${doing}`;
    const x = left < plot.over.clientWidth / 2 ? left + 14 : left - 14 - tip.offsetWidth;
    tip.style.translate = `${x}px ${Math.min(top + 10, plot.over.clientHeight + 24 - tip.offsetHeight)}px`;
  }
}

// Both kinds of figure are defined by now.
if (document.querySelector("figure.timed")) new Timelines((element) => (element.matches(".ranks") ? RankFigure : LineFigure));
