// The four plots of the last minutes.

import { $, count, duration, html, roundUp, STATES, svg } from "./dom.js";

const MARGIN = { left: 46, top: 8, bottom: 18 };
const SPAN_STEP_S = 10;
const BRIDGED_S = 10;

export function showPlots({ span_s, points, overall }) {
  // A frontend that has just started has less to show.
  const known_s = Math.ceil((points[0]?.age_s ?? 1) / SPAN_STEP_S) * SPAN_STEP_S;
  const frame = (id, values, least, format) =>
    axes($(`#${id} svg`), Math.min(span_s, known_s), roundUp(Math.max(least, ...values)), format);
  const series = (read) => points.map((point) => [point.age_s, read(point)]);

  for (const [id, field] of [["first-token", "first_token_s"], ["token-gap", "token_gap_s"]]) {
    const plot = frame(id, points.map((point) => point[field].p95), 0.002, duration);
    plot.curve(series((point) => point[field].p95), "faint");
    plot.curve(series((point) => point[field].p50), "");
    caption(id, [
      ["", duration(overall?.[field].p50), "median"],
      ["faint", duration(overall?.[field].p95), "p95"],
    ]);
  }

  const speeds = series((point) => point.tokens_per_s);
  const throughput = frame("throughput", speeds.map(([, speed]) => speed), 10, count);
  throughput.area(speeds, "wash");
  throughput.curve(speeds, "");
  caption("throughput", [["", count(points.at(-1)?.tokens_per_s ?? 0), "now"]]);

  // Stacked by painting the sum of all states first, and ever fewer of them over it.
  const states = Object.keys(STATES);
  const sumFrom = (first) => (point) =>
    states.slice(first).reduce((sum, state) => sum + (point.rooms[state] ?? 0), 0);
  const rooms = frame("rooms", points.map(sumFrom(0)), 4, count);
  states.forEach((state, index) => rooms.area(series(sumFrom(index)), state));
  caption("rooms", states.map((state) => [state, null, STATES[state]]));
}

/** Each entry is the class of a swatch, a figure or null, and a name. */
function caption(id, entries) {
  const line = $(`#${id} p`);
  line.replaceChildren(
    ...entries.map(([className, figure, name]) =>
      html(
        "span",
        {},
        html("i", { className: `swatch ${className}` }),
        ...(figure === null ? [] : [html("b", {}, figure), " "]),
        name,
      ),
    ),
  );
  $(`#${id} svg`).ariaLabel = `${$(`#${id} h2`).textContent} over time: ${line.innerText}`;
}

/** Clears a plot and draws its grid. Series are lists of [age in seconds, value or null]. */
function axes(canvas, span_s, top, format) {
  const { width, height } = canvas.getBoundingClientRect();
  const floor = height - MARGIN.bottom;
  const x = (age_s) => width - Math.min(1, age_s / span_s) * (width - MARGIN.left);
  const y = (value) => floor - (value / top) * (floor - MARGIN.top);
  const label = (text, at_x, at_y, anchor) =>
    svg("text", { x: at_x, y: at_y, "text-anchor": anchor }, text);
  const place = (series) => series.map(([age_s, value]) => `${x(age_s)},${y(value)}`).join(" ");
  canvas.replaceChildren(
    ...[0, top / 2, top].flatMap((value) => [
      svg("line", { x1: MARGIN.left, x2: width, y1: y(value), y2: y(value) }),
      label(format(value), MARGIN.left - 6, y(value) + 4, "end"),
    ]),
    label(`${span_s} s ago`, MARGIN.left, height - 2, "start"),
    label("now", width, height - 2, "end"),
  );
  return {
    curve(series, className) {
      // A long spell with no samples breaks the line, and a point on its own is a dot.
      const runs = [];
      for (const point of series.filter(([, value]) => value !== null)) {
        const previous = runs.at(-1)?.at(-1);
        if (previous && previous[0] - point[0] <= BRIDGED_S) runs.at(-1).push(point);
        else runs.push([point]);
      }
      for (const run of runs) {
        canvas.append(
          run.length > 1
            ? svg("polyline", { points: place(run), class: `curve ${className}` })
            : svg("circle", { cx: x(run[0][0]), cy: y(run[0][1]), r: 2, class: className }),
        );
      }
    },
    area(series, className) {
      if (!series.length) return;
      const outline = [[series[0][0], 0], ...series, [series.at(-1)[0], 0]];
      canvas.append(svg("polygon", { points: place(outline), class: `area ${className}` }));
    },
  };
}
