// Qwen Speed Compare's report, as a table with remarks.

import { element, line, note, state, why } from "./elements.js";
import { groups } from "./status.js";
import { t, translated } from "./translate.js";

const modeName = (mode) => (mode === "stock" ? t("stock") : mode);

export function comparisonTable(report) {
  const headings = [t("mode"), t("time"), t("spread"), t("speed-up"), t("peak VRAM"), "MAE", "PSNR"];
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
    note(ranking(report.fastest.map(modeName))),
    ...switchesOff(report.switches),
    ...fallbacks(measured),
    ...report.rows.flatMap(remarks),
    legend(report),
  ];
}

function ranking(fastest) {
  const modes = fastest.join(", ");
  if (!modes) return t("One run each cannot tell a difference from noise, so no mode is called the fastest.");
  if (fastest.length > 1) return t("A tie: {modes}. Their times differ by no more than the noise.", { modes });
  return t("The fastest is {modes}.", { modes });
}

function figures(row) {
  const same = row.identical ? t("identical") : t("same pixels");
  const error = [row.mae.toFixed(2), row.psnr === null ? same : `${row.psnr.toFixed(1)} dB`];
  const [fastest, slowest] = [Math.min(...row.seconds_each), Math.max(...row.seconds_each)];
  return [
    modeName(row.mode),
    `${row.seconds.toFixed(2)} s`,
    row.seconds_each.length > 1 ? `${fastest.toFixed(2)}–${slowest.toFixed(2)}` : "–",
    row.ties_with.includes("stock") ? t("tie") : `${row.speedup.toFixed(2)}×`,
    row.peak_vram_gib === null ? "–" : `${row.peak_vram_gib.toFixed(1)} GiB`,
    ...(row.mode === "stock" ? ["–", "–"] : error),
  ];
}

function switchesOff(switches) {
  const effects = {
    native_kernels: t("native_kernels is off, so every mode keeps stock's arithmetic, and nothing runs in 8 bits."),
    fuse_text_qkv: t("fuse_text_qkv is off, so the text's Q, K and V are computed apart."),
    cuda_graphs: t("cuda_graphs is off, so no step is replayed."),
  };
  return Object.keys(effects)
    .filter((name) => !switches[name])
    .map((name) => note(effects[name]));
}

/** Each cause of a fallback once, with the modes and features that it touched. */
function fallbacks(rows) {
  const causes = new Map();
  for (const { mode, status } of rows) {
    for (const group of groups(status).filter((entry) => entry.state === "fallback")) {
      if (!causes.has(group.reason)) causes.set(group.reason, { ...group, modes: new Set(), labels: new Set() });
      const cause = causes.get(group.reason);
      cause.modes.add(modeName(mode));
      for (const { label } of group.members) cause.labels.add(label);
    }
  }
  return [...causes.values()].map((cause) => {
    const heading = state("fallback", t("Fell back in {modes}:", { modes: [...cause.modes].join(", ") }));
    return note(heading, " ", [...cause.labels].join(" · "), why(cause));
  });
}

function remarks({ mode, error, status, attention_8bit }) {
  if (error) return [note(state("fallback", t("{mode} failed", { mode })), " ", translated(error))];
  const texts = [...(attention_8bit ? [t("attention ran in 8 bits.")] : []), ...status.notes.map(translated)];
  return texts.map((text) => note(`${modeName(mode)}: ${text}`));
}

function legend({ runs, pictures }) {
  const sentences = [
    runs > 1 && t("Times are medians of {n} runs.", { n: runs }),
    t("Times leave out warm-up. VRAM is the whole card's. MAE is in levels of 0 to 255."),
    pictures > 1 && t("MAE and PSNR are of all {n} pictures together. Each sheet has its own.", { n: pictures }),
  ];
  return element("div", "qf-note qf-quiet", sentences.filter(Boolean).join(" "));
}
