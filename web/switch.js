// The setting QwenFast.Mode: its entry in the settings, the offer to turn it on, and the verdict on its runs.

import { app } from "../../scripts/app.js";
import { button, element, line, note } from "./elements.js";
import { Notice } from "./notices.js";
import { statusLine, statusTable } from "./status.js";
import { t } from "./translate.js";

const MODE = "QwenFast.Mode";
const OFFERED = "QwenFast.Offered";

const offer = new Notice("offer");
const verdict = new Notice("verdict");
let shown;

const setting = () => app.extensionManager.setting;

export const SETTINGS = [
  {
    id: MODE,
    category: ["Qwen Fast", "Qwen-Image", "Mode"],
    name: "Speed up every Qwen-Image workflow",
    tooltip:
      "Choose fast for everyday use: it has stock's precision, though details can move. " +
      "exact gives stock's very picture. 8bit is the fastest, with a little more error. " +
      "Qwen Fast's own nodes in a workflow win over this.",
    type: "combo",
    options: ["off", "exact", "fast", "8bit"],
    defaultValue: "off",
    onChange(_, before) {
      if (before !== undefined) setting().set(OFFERED, true);
    },
  },
  { id: OFFERED, name: "The switch has been offered", type: "hidden", defaultValue: false },
];

export function offerOnce() {
  if (setting().get(OFFERED) || setting().get(MODE) !== "off") return;
  setting().set(OFFERED, true);
  const effects = {
    fast: t("For everyday use. It has stock's precision, but rounds differently, so details can move."),
    exact: t("The very same picture as now, with a smaller gain."),
    "8bit": t("The fastest, with a little more error."),
  };
  const choose = (mode) => setting().set(MODE, mode).then(() => offer.hide());
  offer.show(
    line("qf-title", t("Qwen Fast can speed up this workflow")),
    ...Object.keys(effects).map((mode) => element("div", "qf-choice", button(mode, () => choose(mode)), effects[mode])),
    note(t("It holds for every Qwen-Image workflow, and changes none of them. Change it under Settings, Qwen Fast.")),
  );
}

/** Samplers that fared alike share a line. A card that was closed stays so until there is another run. */
export function showVerdict(statuses) {
  if (JSON.stringify(statuses) === shown) return;
  shown = JSON.stringify(statuses);
  if (statuses.length === 0) return verdict.hide();
  const distinct = new Map(statuses.map((status) => [`${status.mode} ${status.summary}`, status]));
  verdict.show(...[...distinct.values()].map(foldedTable));
}

function foldedTable(status) {
  const [, ...details] = statusTable(status);
  return element("details", "", element("summary", "", "Qwen Fast: ", ...statusLine(status)), ...details);
}
