// Shows the reports of the Qwen Fast nodes on the nodes themselves.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { comparisonTable } from "./comparison.js";
import { Panel } from "./panel.js";
import { statusLine, statusTable } from "./status.js";
import { loadTranslations } from "./translate.js";

const VIEWS = {
  QwenSpeedMode: { key: "qwen_fast", render: statusLine, width: 300, height: 62, brief: true },
  QwenFastSampler: { key: "qwen_fast", render: statusLine, width: 340, height: 62, brief: true },
  QwenKernelStatus: { key: "qwen_fast", render: statusTable, width: 400, height: 120 },
  QwenSpeedCompare: { key: "qwen_fast_compare", render: comparisonTable, width: 520, height: 120 },
};

const panels = new WeakMap();
const ofLatestPrompt = new Set(); // outputs, as JSON: the frontend keeps only copies of them

/** Yields each panel of a graph and its subgraphs, with the key of its node in `app.nodeOutputs`. */
function* panelsOf(graph, prefix = "") {
  for (const node of graph?.nodes ?? []) {
    if (panels.has(node)) yield [panels.get(node), `${prefix}${node.id}`];
    if (node.subgraph) yield* panelsOf(node.subgraph, `${node.subgraph.id}:`);
  }
}

app.registerExtension({
  name: "QwenFast.Reports",

  async init() {
    const href = new URL("qwen_fast.css", import.meta.url).href;
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    await loadTranslations();
  },

  setup() {
    // A prompt can fail, or leave a node out. What a panel shows is therefore old until its node reports again.
    api.addEventListener("execution_start", () => {
      ofLatestPrompt.clear();
      for (const [panel] of panelsOf(app.rootGraph ?? app.graph)) panel.age();
    });
    api.addEventListener("executed", ({ detail: { output } }) => {
      if (Object.values(VIEWS).some((view) => output?.[view.key])) ofLatestPrompt.add(JSON.stringify(output));
    });
    // Speed Mode hears of a run after it has returned. As its output, the report is kept like any other.
    api.addEventListener("qwen_fast.run", ({ detail: { prompt_id, node, status } }) => {
      const detail = { prompt_id, node, display_node: node, output: { qwen_fast: [status] } };
      api.dispatchEvent(new CustomEvent("executed", { detail }));
    });
  },

  nodeCreated(node) {
    const view = VIEWS[node.comfyClass];
    if (!view) return;
    const panel = new Panel(node, view);
    panels.set(node, panel);
    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      panel.show(output, { earlier: false });
    };
  },

  // Outputs come back this way after an undo, a change of tab, or loading a job from the history.
  onNodeOutputsUpdated(outputs) {
    for (const [panel, key] of panelsOf(app.rootGraph ?? app.graph)) {
      panel.show(outputs[key], { earlier: !ofLatestPrompt.has(JSON.stringify(outputs[key])) });
    }
  },
});
