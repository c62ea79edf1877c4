// A chart of stacked bars. Its widths are percentages, so it fits any screen without scaling its text.

import { h, svg } from "./dom.js";

const TOP = 14;
const HEIGHT = 92;

/**
 * @param {object} chart
 * @param {string} chart.label For those who can't see it: what it shows, and where its figures are.
 * @param {{name: string, row?: object}[]} chart.bars A period in which nothing ran has no row.
 * @param {{tone: string, of: (row: object) => number}[]} chart.series From the bottom up.
 * @param {number} chart.least The lowest that the scale's top may be.
 * @param {(row: object) => string | false} [chart.mark] A sign to put above a bar.
 */
export function barChart({ label, bars, series, format, describe, least, mark = () => false }) {
  const totals = bars.map(({ row }) => (row ? series.reduce((total, each) => total + each.of(row), 0) : 0));
  const most = roundUp(Math.max(least, ...totals));
  const y = (value) => TOP + HEIGHT * (1 - value / most);
  const x = (place) => `${(100 * place) / bars.length}%`;

  const drawBar = ({ name, row }, index) => {
    let level = 0;
    const pieces = series.map(({ tone, of }) => {
      const height = Math.max((HEIGHT * of(row)) / most, 1);
      level += of(row);
      return (
        of(row) > 0 &&
        svg("rect", { class: tone, x: x(index + 0.15), width: x(0.7), y: Math.min(y(level), y(0) - 1), height })
      );
    });
    const sign = mark(row) && svg("text", { x: x(index + 0.5), y: y(level) - 4, "text-anchor": "middle" }, mark(row));
    return svg("g", svg("title", `${name}: ${describe(row)}`), pieces, sign);
  };

  const ticks = [most, most / 2, 0];
  const lines = ticks.map((value) => svg("line", { x1: 0, x2: "100%", y1: y(value), y2: y(value) }));
  const ends = [
    svg("text", { x: 0, y: y(0) + 16 }, bars[0].name),
    svg("text", { x: "100%", y: y(0) + 16, "text-anchor": "end" }, bars.at(-1).name),
  ];
  const picture = {
    role: "img",
    "aria-label": label,
    width: "100%",
    height: y(0) + 20,
  };
  const scale = h(
    "div.scale",
    { "aria-hidden": "true" },
    ticks.map((value) => h("span", format(value))),
  );
  return h(
    "div.chart",
    scale,
    svg(
      "svg",
      picture,
      lines,
      bars.map((bar, index) => bar.row && drawBar(bar, index)),
      ends,
    ),
  );
}

/** A bar that is filled to this share. It only illustrates a figure that stands beside it. */
export function meter(share, tone) {
  const width = `${100 * Math.min(share || 0, 1)}%`;
  return svg("svg", { class: `filled ${tone}`, "aria-hidden": "true" }, svg("rect", { width, height: "100%" }));
}

/** To a number whose half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}
