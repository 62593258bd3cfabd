// A run's status, as a line and as a table.

import { element, fix, line, note, state, why } from "./elements.js";
import { t, translated } from "./translate.js";

const STATES = ["fallback", "active", "off"];
const NEUTRAL_VERDICTS = ["stock", "not sampled", "forecast", "cancelled", "unknown"];

const count = (number) => number.toLocaleString("en");
const stateName = (name) => ({ active: t("active"), fallback: t("fallback"), off: t("off") })[name] ?? name;

/** A Speed Mode that was not used has only a verdict. */
export function statusLine(status) {
  if (!status.mode) return [summary(status), " ", translated(status.advice ?? "")];
  return [`${[status.mode, stepTime(status)].filter(Boolean).join(" · ")} · `, summary(status)];
}

export function statusTable(status) {
  const isPrevious = status.source === "previous run";
  const adviceIsInTable = Object.values(status.features).some((feature) => feature.fix === status.advice);
  return [
    element("div", "qf-title", isPrevious && element("span", "qf-tag", t("Previous run")), summary(status)),
    !adviceIsInTable && fix(status.advice),
    status.mode !== "unknown" && line("qf-note", t("Mode {mode}", status), stepTime(status), blockSpeed(status)),
    status.model !== "unknown" && line("qf-quiet", status.model, status.device),
    counters(status),
    ...status.notes.map((text) => note(translated(text))),
    featureTable(status),
  ].filter(Boolean);
}

/** Features that share a state, a reason and a fix, with fallbacks first. */
export function groups(status) {
  const found = new Map();
  for (const [name, feature] of Object.entries(status.features)) {
    const key = JSON.stringify([feature.state, feature.reason, feature.fix]);
    if (!found.has(key)) found.set(key, { ...feature, members: [] });
    found.get(key).members.push({ name, label: translated(status.labels[name]), calls: feature.calls });
  }
  return [...found.values()].sort((a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state));
}

function summary({ verdict, summary }) {
  const colour = verdict === "sped up" ? "active" : NEUTRAL_VERDICTS.includes(verdict) ? "off" : "fallback";
  return state(colour, translated(summary));
}

function stepTime({ steps, ms_per_step }) {
  return steps > 0 && t("{ms} ms a step", { ms: count(Math.round(ms_per_step)) });
}

function blockSpeed({ block_speedup }) {
  return block_speedup && t("a block at {ratio}× stock's speed", { ratio: block_speedup.toFixed(2) });
}

function counters({ blocks: { pack, stock }, graphs: { replays } }) {
  const blocks = t("Blocks: {pack} by Qwen Fast, {stock} by stock", { pack: count(pack), stock: count(stock) });
  return pack + stock > 0 && line("qf-quiet", blocks, replays > 0 && t("{n} replays", { n: count(replays) }));
}

/** In mode off, the leading sentence already says why features are off. The text encoder may still have run. */
function featureTable(status) {
  const shown = groups(status).filter((group) => status.mode !== "off" || group.state !== "off");
  return shown.length > 0 && element("table", "qf-features", ...shown.map(featureRows));
}

function featureRows(group) {
  const rows = group.members.map(({ name, label, calls }) => {
    const cells = [label, state(group.state, stateName(group.state)), calls > 0 && t("{n} calls", { n: count(calls) })];
    return Object.assign(element("tr", "", ...cells.map((cell) => element("td", "", cell))), { title: name });
  });
  const cause = group.reason && Object.assign(element("td", "", why(group)), { colSpan: 3 });
  return element("tbody", "", ...rows, cause && element("tr", "", cause));
}
