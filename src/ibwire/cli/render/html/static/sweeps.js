// Charts against load, which charts.js styles. Latency grows without end past saturation, so its scale is logarithmic.

function drawSweep(figure) {
  const { unit, lines } = JSON.parse(figure.querySelector("script").textContent);
  const box = figure.querySelector(".plot");
  const format = FORMATS[unit];
  const size = () => ({ width: box.clientWidth, height: 260 });
  const labels = (formatTick) => (_, ticks) => ticks.map((tick) => (tick == null ? "" : formatTick(tick)));
  let plot;
  const draw = () => {
    plot?.destroy();
    const options = {
      ...size(),
      padding: [8, 36, 0, 0],
      scales: {
        x: { time: false, range: (_, __, high) => [0, high * 1.03] },
        y: unit === "ns" ? { distr: 3 } : { range: (_, __, high) => [0, high * 1.08] },
      },
      axes: [
        { ...axisStyle(), size: 28, space: 80, values: labels(FORMATS.share) },
        { ...axisStyle(), size: 76, values: labels(format) },
      ],
      series: [
        { label: "load", value: (_, load) => (load == null ? "" : FORMATS.share(load)) },
        ...lines.map((line, place) => seriesOptions(line, place, format)),
      ],
      legend: { markers: { fill: (self, place) => self.series[place].stroke() } },
      cursor: { y: false, drag: { x: false } },
    };
    plot = new uPlot(options, alignLines(lines), box);
  };
  draw();
  new ResizeObserver(() => requestAnimationFrame(() => plot.setSize(size()))).observe(box);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

document.querySelectorAll("#sweeps figure").forEach(drawSweep);
