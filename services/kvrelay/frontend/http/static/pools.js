// The verdict, and each pool's workers.

import { $, count, html, percent, plural } from "./dom.js";

export function showBanner(mood, headline, detail, banner = $("#verdict")) {
  banner.hidden = false;
  banner.className = `banner ${mood}`;
  // A screen reader announces every change.
  if (banner.textContent !== `${headline} ${detail}`) {
    banner.replaceChildren(html("strong", {}, headline), " ", detail);
  }
}

export function showModels(workers) {
  const serving = workers.filter((worker) => worker.state !== "incompatible");
  const sets = [...new Set(serving.map((worker) => worker.fingerprint))].sort().map((each) => {
    const members = serving.filter((worker) => worker.fingerprint === each);
    const { model, revision } = members.find((worker) => worker.model) ?? {};
    const name = (model ?? "An unnamed model") + (revision ? ` at ${revision.slice(0, 12)}` : "");
    return `${name} (${each.slice(0, 10)}) is on ${members.map(({ id }) => id).sort().join(", ")}.`;
  });
  $("#mixed").hidden = sets.length < 2;
  if (sets.length > 1) {
    const headline = `Workers have ${sets.length} sets of weights or KV layouts, so answers may differ.`;
    showBanner("strained", headline, sets.join(" "), $("#mixed"));
  }
}

export function showPools(data) {
  const counts = {};
  for (const [role, pool] of Object.entries(data.pools)) {
    const workers = data.workers.filter((worker) => worker.role === role);
    workers.sort((a, b) => a.id.localeCompare(b.id));
    const silent = data.silent.filter((worker) => worker.role === role);
    const starting = data.starting[role];
    const ready = workers.filter(({ state }) => ["ready", "full"].includes(state)).length;
    const staying = workers.filter(({ state }) => state !== "draining").length;
    const wanted = staying + silent.length + starting;
    counts[role] = { ready, wanted };

    $(`#${role}`).classList.toggle("bottleneck", data.bottlenecks.includes(role));
    const summary = $(`#${role} .summary`);
    summary.title = `Means over the last ${data.window_s} s`;
    summary.replaceChildren(
      html("span", { className: ready < wanted ? "warn" : "" }, `${ready} of ${wanted} ready`),
      ` · ${percent(pool.busy)} busy · mean queue ${pool.queue.toFixed(1)}`,
    );
    const rows = [
      ...workers.map(workerRow),
      ...silent.map(({ id, for_s }) => note("bad", html("code", {}, id), ` silent for ${count(for_s)} s`)),
      ...(starting ? [note("warn", `${plural(starting, "worker")} starting`)] : []),
    ];
    const none =
      role === "prefill" && !data.expects_prefill
        ? note("quiet", "None is wanted: decode workers compute the prompts.")
        : note("bad", "No worker answers.");
    $(`#${role} tbody`).replaceChildren(...(rows.length ? rows : [none]));
  }
  showBanner(...verdict(data, counts));
}

const note = (className, ...parts) => html("tr", {}, html("td", { colSpan: 6, className }, ...parts));

function verdict({ not_ready, bottlenecks, waited_for, lost, silent, expects_prefill }, counts) {
  const were = lost.length > 1 ? `${lost.length} workers were lost.` : "A worker was lost.";
  if (not_ready) return ["down", `${lost.length ? `${were} ` : ""}Not ready:`, `${not_ready}.`];
  if (lost.length) {
    return ["strained", were, `${lost.join(", ")} stopped answering. Open requests were retried.`];
  }
  if (bottlenecks.length > 1) {
    return ["strained", "Both pools are full.", "Each is busy and has a queue. Add workers to both."];
  }
  const [headline, detail] = {
    prefill: ["Prefill", "Prompts queue for it while it is busy. Add prefill workers."],
    decode: ["Decode", "Prompts wait for its KV blocks or for a place in its batch. Add decode workers."],
    transfer: ["The KV transfer", "Prompts wait although both pools have room. Check the links between the pools."],
  }[bottlenecks[0]] ?? [];
  if (headline) return ["strained", `${headline} is the bottleneck.`, detail];
  const short = Object.entries(counts).filter(([, { ready, wanted }]) => ready < wanted);
  if (short.length) {
    const pools = short.map(([role, { ready, wanted }]) => `The ${role} pool has ${ready} of ${wanted} ready.`);
    return ["strained", silent.length ? "A worker is silent." : "Not every worker is ready.", pools.join(" ")];
  }
  if (waited_for.length) {
    return ["", `Some prompts had to wait for ${waited_for[0]}.`, "That pool has not stayed full."];
  }
  if (!expects_prefill) return ["", "The decode pool keeps up.", "No queue has built up."];
  return ["", "Both pools keep up.", "No queue has built up for either."];
}

function workerRow(worker) {
  const { total, held, cached, quarantined } = worker.blocks;
  const blocks = [`${percent(held / total)} held`, `${percent(cached / total)} cached`];
  if (quarantined) blocks.push(`${count(quarantined)} quarantined`);
  const number = (value) => html("td", { className: "number" }, count(value));
  return html(
    "tr",
    {},
    html("td", { title: `pid ${worker.pid}, ${worker.model ?? "unnamed model"}` }, html("code", {}, worker.id), about(worker)),
    meter({ busy: worker.pace.busy }, percent(worker.pace.busy), "The share of its time in steps"),
    meter(
      { held: held / total, quarantined: quarantined / total, cached: cached / total },
      blocks.join(" · "),
      `${count(held)} held and ${count(cached)} cached, of ${count(total)}`,
    ),
    number(worker.running),
    number(worker.waiting),
    number(worker.pace.tokens_per_s),
  );
}

function about({ state, node, links }) {
  const mood = { ready: "", full: "warn", draining: "warn" }[state] ?? "bad";
  const transports = [...new Set(links.map((link) => link.transport))].join(", ");
  const speeds = links.map((link) => link.bytes_per_s).filter(Boolean);
  const slowest = speeds.length ? ` ${Number((Math.min(...speeds) / 1e9).toPrecision(2))} GB/s` : "";
  const facts = [node, transports + slowest].filter(Boolean).map((fact) => ` · ${fact}`);
  return html("span", { className: "quiet" }, html("span", { className: mood }, state), ...facts);
}

function meter(shares, caption, title) {
  const parts = Object.entries(shares).map(([className, share]) =>
    html("i", { className, style: { width: `${100 * share}%` } }),
  );
  const bar = html("div", { className: "meter" }, ...parts);
  return html("td", { title }, bar, html("span", { className: "quiet" }, caption));
}
