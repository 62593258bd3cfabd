// Shows the server's reports on the Qwen Fast nodes, and over the canvas.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { comparisonTable } from "./comparison.js";
import { element, line } from "./elements.js";
import { Notice } from "./notices.js";
import { Panel } from "./panel.js";
import { fetchReports, isOwnPrompt, NO_REPORTS, rememberPrompts, rootGraph } from "./reports.js";
import { statusLine, statusTable } from "./status.js";
import { offerOnce, SETTINGS, showVerdict } from "./switch.js";
import { loadTranslations, t, translated } from "./translate.js";

const VIEWS = {
  QwenSpeedMode: { render: statusLine, width: 300, least: 82, height: 96 },
  QwenFastSampler: { render: statusLine, width: 340, least: 82, height: 96 },
  QwenKernelStatus: { render: statusTable, width: 400, least: 120, height: 380 },
  QwenSpeedCompare: { render: comparisonTable, width: 520, least: 120, height: 280 },
};
const PACK = decodeURIComponent(new URL(import.meta.url).pathname.split("/").at(-2));

const panels = new WeakMap();
const failure = new Notice("error");
let reports = NO_REPORTS;
let running = null; // a prompt's id
let requests = 0;

/** Yields each node of a graph and its subgraphs that has a panel, with its id in a prompt. */
function* nodesOf(graph, prefix = "") {
  for (const node of graph?.nodes ?? []) {
    if (panels.has(node)) yield [node, `${prefix}${node.id}`];
    if (node.subgraph) yield* nodesOf(node.subgraph, `${prefix}${node.id}:`);
  }
}

function draw() {
  const outdated = isOwnPrompt(running);
  for (const [node, id] of nodesOf(rootGraph())) {
    const found = reports.nodes[id]?.type === node.comfyClass ? reports.nodes[id] : undefined;
    panels.get(node).show(found?.report, { earlier: outdated || found?.earlier });
  }
  showVerdict(outdated ? [] : reports.switch);
}

async function refresh() {
  const request = ++requests;
  const fetched = await fetchReports();
  if (request !== requests) return;
  reports = fetched;
  draw();
  if (reports.ran_on_stock) offerOnce();
}

/** The editor shows an error's cause only in its log, under other lines, and only in English. */
function showFailure({ traceback, exception_message }) {
  if (!traceback?.at(-1)?.split(/[\\/]/).includes(PACK)) return;
  const cause = element("div", "qf-note qf-lines", translated(exception_message.trim()));
  failure.show(line("qf-title qf-fallback", t("Qwen Fast stopped the prompt")), cause);
}

app.registerExtension({
  name: "QwenFast.Reports",
  settings: SETTINGS,

  async init() {
    const href = new URL("qwen_fast.css", import.meta.url).href;
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    await loadTranslations();
  },

  setup() {
    rememberPrompts(refresh);
    api.addEventListener("execution_start", ({ detail }) => {
      running = detail.prompt_id;
      failure.hide();
      draw();
    });
    // This follows the writing of a prompt's history, which execution_success does not.
    api.addEventListener("executing", ({ detail: node }) => {
      if (node !== null) return;
      running = null;
      refresh();
    });
    api.addEventListener("execution_error", ({ detail }) => showFailure(detail));
    api.addEventListener("qwen_fast.run", () => {}); // It is for API clients. The editor logs a type that nobody takes.
  },

  nodeCreated(node) {
    if (VIEWS[node.comfyClass]) panels.set(node, new Panel(node, VIEWS[node.comfyClass]));
  },

  // After a reload, an undo and a change of tab. The editor names its new active workflow only afterwards.
  afterConfigureGraph() {
    reports = NO_REPORTS;
    draw();
    setTimeout(refresh);
  },
});
