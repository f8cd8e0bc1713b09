// A bar for each recent sub-request. All start at the left and share one scale, which fits the
// rows in view: one long answer further down would otherwise flatten them all.

import { $, count, duration, html, plural, roundUp, STATES } from "./dom.js";

const OWN_KEPT = 100;

let latest = { frontend: null, rows: [] };
let shown = latest;
let expanded = null;
/** The one row that Tab stops at. Arrow keys reach the others. */
let current = null;
let pressing = false;
/** The ids of the requests that the prompt box has sent. */
let own = [];
/** Each line on show, by name, with the JSON that it was built from. */
let built = new Map();

const nameOf = (row) => `${row.request}-p${row.prompt_index}`;
const length = (seconds) => `calc(${seconds} * var(--second))`;
const isOpen = (row) => row.state in STATES;

export function markOwn(request) {
  own = [...own, request].slice(-OWN_KEPT);
}

export function showTimeline(frontend, rows) {
  latest = { frontend, rows };
  if ($("#pause").checked || pressing) return;
  // An ended row stays while it is being read, even if the frontend has since forgotten it.
  const read = shown.rows.find((row) => nameOf(row) === expanded);
  const forgotten = read && !rows.some((row) => nameOf(row) === expanded);
  const kept = forgotten && !isOpen(read) && frontend === shown.frontend ? [read] : [];
  shown = { frontend, rows: [...rows, ...kept] };
  draw();
}

function draw() {
  const troubled = $("#troubled").checked;
  const isLatestOwn = (row) => isOpen(row) && row.request === own.at(-1);
  const rows = shown.rows
    .filter((row) => !troubled || row.retries.length || row.state === "failed")
    .sort((a, b) => isLatestOwn(b) - isLatestOwn(a));
  const before = built;
  built = new Map();
  const reuse = (name, facts, build) => {
    const json = JSON.stringify(facts);
    const entry = before.get(name)?.json === json ? before.get(name) : { json, element: build() };
    built.set(name, entry);
    return entry.element;
  };
  const lines = rows.flatMap((row) => {
    const name = nameOf(row);
    const facts = [{ ...row, age_s: null }, name === expanded, own.includes(row.request)];
    const first = reuse(name, facts, () => line(row));
    return name === expanded ? [first, reuse("details", facts, () => details(row))] : [first];
  });
  const nothing = troubled ? "None was retried or failed." : "This frontend has had no request yet.";
  const empty = html("tr", {}, html("td", { colSpan: 5, className: "quiet" }, nothing));
  holdingStill(() => arrange($("#timeline tbody"), lines.length ? lines : [empty]));
  setTabStop(built.has(current) ? current : lines[0]?.id);
  rescale();
}

/** Unlike replaceChildren, this leaves a line that stays alone, and so keeps text selected. */
function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Keeps the focus through a change, and the expanded row where it is on the screen. */
function holdingStill(change) {
  const top = () => document.getElementById(expanded)?.getBoundingClientRect().top;
  const [focused, before] = [document.activeElement.closest("#timeline tr"), top()];
  change();
  $("#timeline .scroll").scrollTop += top() - before || 0;
  if (focused) {
    (document.getElementById(focused.id) ?? $("#timeline tbody tr")).focus({ preventScroll: true });
  }
}

function setTabStop(name) {
  for (const row of document.querySelectorAll("#timeline tr[id]")) {
    row.tabIndex = row.id === name ? 0 : -1;
  }
}

function step(from, key) {
  const all = [...document.querySelectorAll("#timeline tr[id]")];
  const index = all.indexOf(from);
  return all[{ ArrowDown: index + 1, ArrowUp: index - 1, Home: 0, End: all.length - 1 }[key]];
}

function rescale() {
  const view = $("#timeline .scroll").getBoundingClientRect();
  const inView = shown.rows.filter((row) => {
    const box = document.getElementById(nameOf(row))?.getBoundingClientRect();
    return box && box.bottom > view.top && box.top < view.bottom;
  });
  const scale_s = roundUp(Math.max(0.01, ...inView.map((row) => row.duration_s)));
  const ticks = [0, scale_s / 2, scale_s].map((tick) => html("span", {}, duration(tick)));
  $("#timeline .axis").replaceChildren(html("div", {}, ...ticks));
  $("#timeline").style.setProperty("--second", `${100 / scale_s}%`);
}

/** [state, start, length] for each stay in a state. */
function stays({ states, duration_s }) {
  return states.map(([state, start_s], index) => {
    return [state, start_s, (states[index + 1]?.[1] ?? duration_s) - start_s];
  });
}

function line(row) {
  const marks = [
    ...stays(row).map(([state, start_s, length_s]) =>
      html("i", {
        className: `state ${state}`,
        title: `${STATES[state]}: ${duration(length_s)}`,
        style: { left: length(start_s), width: length(length_s) },
      }),
    ),
    ...row.retries.map(([reason, at_s]) =>
      html("i", { className: "retry", title: reason, style: { left: length(at_s) } }),
    ),
  ];
  const toggle = () => {
    expanded = expanded === nameOf(row) ? null : nameOf(row);
    draw();
  };
  const retries = plural(row.retries.length, "retry", "retries");
  return html(
    "tr",
    {
      id: nameOf(row),
      tabIndex: -1,
      className: own.includes(row.request) ? "own" : "",
      ariaExpanded: nameOf(row) === expanded,
      onclick: toggle,
      onfocus: () => setTabStop((current = nameOf(row))),
      onkeydown: (event) => {
        const target = step(event.currentTarget, event.key);
        const toggles = ["Enter", " "].includes(event.key);
        if (target || toggles) event.preventDefault();
        target?.focus();
        if (toggles) toggle();
      },
    },
    html(
      "td",
      {},
      html("code", {}, `…${row.request.slice(-8)}-p${row.prompt_index}`),
      own.includes(row.request) ? html("b", {}, " yours") : "",
    ),
    html(
      "td",
      { className: { failed: "bad", aborted: "warn" }[row.state] ?? "" },
      row.state,
      row.retries.length ? html("span", { className: "bad" }, ` · ${retries}`) : "",
    ),
    html("td", { className: "number" }, `${count(row.prompt_tokens)} → ${count(row.generated_tokens)}`),
    html("td", {}, html("div", { className: "bar" }, ...marks)),
    html("td", { className: "number" }, duration(row.duration_s)),
  );
}

function details(row) {
  const times = stays(row).map(([state, , length_s]) => `${STATES[state]} ${duration(length_s)}`);
  const began = new Date(Date.now() - 1000 * row.age_s);
  const sentences = [
    `${row.request}, room ${row.room}, began at ${began.toLocaleTimeString()}`,
    [row.prefill, row.decode].filter(Boolean).join(" → "),
    times.join(", "),
    ...row.retries.map(([reason, at_s]) => `Retried after ${duration(at_s)}: ${reason}`),
    row.reason,
  ];
  const paragraphs = sentences.filter(Boolean).map((sentence) => html("p", {}, sentence));
  return html("tr", { className: "details" }, html("td", { colSpan: 5 }, ...paragraphs));
}

$("#troubled").addEventListener("change", () => {
  expanded = null;
  draw();
});
$("#timeline .scroll").addEventListener("scroll", rescale);
$("#pause").addEventListener("change", () => showTimeline(latest.frontend, latest.rows));
$("#timeline tbody").addEventListener("pointerdown", () => (pressing = true));
for (const name of ["pointerup", "pointercancel", "contextmenu"]) {
  document.addEventListener(name, () => (pressing = false));
}
