// Turns reports into elements. Strings only ever become text nodes: they hold file names and error messages.

import { t } from "./translate.js";

const STATES = ["fallback", "active", "off"];

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

const count = (number) => number.toLocaleString("en");
const line = (className, ...facts) => element("div", className, facts.filter(Boolean).join(" · "));
const state = (name, text) => element("span", `qf-state qf-${name}`, text);
const stateName = (name) => ({ active: t("active"), fallback: t("fallback"), off: t("off") })[name] ?? name;
const fix = (text) => text && element("div", "qf-fix", element("b", "", t("Fix:")), " ", text);
const why = (cause) => element("div", "qf-why", cause.reason, fix(cause.fix));

function stepTime(status) {
  return status.steps > 0 && t("{ms} ms a step", { ms: count(Math.round(status.ms_per_step)) });
}

function sourceName(status) {
  return { "previous run": t("previous run"), forecast: t("forecast") }[status.source];
}

/** Features that share a state, a reason and a fix, with fallbacks first. */
function groups(status) {
  const found = new Map();
  for (const [name, feature] of Object.entries(status.features)) {
    const key = JSON.stringify([feature.state, feature.reason, feature.fix]);
    if (!found.has(key)) found.set(key, { ...feature, members: [] });
    found.get(key).members.push({ name, calls: feature.calls });
  }
  return [...found.values()].sort((a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state));
}

export function statusLine(status) {
  const states = Object.values(status.features).map((feature) => feature.state);
  const [fallbacks, active] = STATES.map((name) => states.filter((other) => other === name).length);
  const verdict = fallbacks
    ? state("fallback", t("{n} fell back", { n: fallbacks }))
    : state(active ? "active" : "off", t("{n} active", { n: active }));
  const facts = [sourceName(status), status.mode, stepTime(status)].filter(Boolean);
  const replays = status.graphs.replays > 0 && ` · ${t("{n} replays", { n: count(status.graphs.replays) })}`;
  return [`${facts.join(" · ")} · `, verdict, replays || ""];
}

export function statusTable(status) {
  const counters = [
    t("{pack} fast blocks, {stock} stock", { pack: count(status.blocks.pack), stock: count(status.blocks.stock) }),
    t("{n} replays", { n: count(status.graphs.replays) }),
  ];
  return [
    line("qf-title", sourceName(status), t("Mode {mode}", status), stepTime(status)),
    line("qf-quiet", status.model, status.device),
    status.source === "forecast" ? "" : line("qf-quiet", ...counters),
    element("table", "qf-features", ...groups(status).map(featureRows)),
    ...(status.notes ?? []).map((note) => element("div", "qf-note", note)),
  ];
}

function featureRows(group) {
  const rows = group.members.map(({ name, calls }) => {
    const cells = [name, state(group.state, stateName(group.state)), calls > 0 && t("{n} calls", { n: count(calls) })];
    return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
  });
  const cause = Object.assign(element("td", "", why(group)), { colSpan: 3 });
  return element("tbody", "", ...rows, group.reason && element("tr", "", cause));
}

export function comparisonTable(report) {
  const headings = [t("mode"), t("time"), t("speed-up"), t("peak VRAM"), "MAE", "PSNR"];
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const measured = report.rows.filter((entry) => !entry.error);
  return [
    line("qf-title", report.device),
    element(
      "table",
      "qf-figures",
      element("thead", "", row("th", headings)),
      element("tbody", "", ...measured.map((entry) => row("td", figures(entry)))),
    ),
    ...remarks(report.rows),
    line("qf-note qf-quiet", t("Times leave out warm-up. VRAM is the whole card's. MAE is in levels of 0 to 255.")),
  ];
}

function figures(row) {
  const same = row.identical ? t("identical") : t("same pixels");
  const error = [row.mae.toFixed(2), row.psnr === null ? same : `${row.psnr.toFixed(1)} dB`];
  return [
    row.mode,
    `${row.seconds.toFixed(2)} s`,
    `${row.speedup.toFixed(2)}×`,
    row.peak_vram_gib === null ? "–" : `${row.peak_vram_gib.toFixed(1)} GiB`,
    ...(row.mode === "stock" ? ["–", "–"] : error),
  ];
}

/** Failures, notes, and each cause of a fallback once, with the modes and features that it touched. */
function remarks(rows) {
  const others = [];
  const causes = new Map();
  for (const { mode, error, status } of rows) {
    if (error) {
      others.push(element("div", "qf-note", state("fallback", t("{mode} failed", { mode })), " ", error));
      continue;
    }
    others.push(...(status.notes ?? []).map((note) => element("div", "qf-note", `${mode}: ${note}`)));
    for (const group of groups(status).filter((entry) => entry.state === "fallback")) {
      if (!causes.has(group.reason)) causes.set(group.reason, { ...group, modes: new Set(), names: new Set() });
      const cause = causes.get(group.reason);
      cause.modes.add(mode);
      for (const { name } of group.members) cause.names.add(name);
    }
  }
  const fallbacks = [...causes.values()].map((cause) => {
    const heading = state("fallback", t("Fell back in {modes}:", { modes: [...cause.modes].join(", ") }));
    return element("div", "qf-note", heading, " ", [...cause.names].join(", "), why(cause));
  });
  return [...fallbacks, ...others];
}
