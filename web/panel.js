// The widget that holds a node's report. It is in neither saved workflows nor API prompts.

import { element } from "./elements.js";
import { passGesturesToCanvas } from "./gestures.js";
import { t } from "./translate.js";

const MARGIN = 10;

/** A subgraph's node cannot show a report. The frontend offers every widget for that, unless it is disabled. */
function keepFromPromotion(node, widget, root) {
  Object.defineProperty(widget, "disabled", { get: () => node.graph?.isRootGraph === false, set() {} });
  widget.isVisible = () => !widget.hidden && (node.isWidgetVisible?.(widget) ?? true);
  root.addEventListener("contextmenu", (event) => event.stopPropagation()); // that menu offers even a disabled one
}

/** A report never resizes its node, which would be an edit of the workflow. A long one scrolls. */
export class Panel {
  #view;
  #content = element("div", "qf-content");
  #root = element("div", "qwen-fast qf-panel", this.#content);

  constructor(node, view) {
    this.#view = view;
    this.#root.dataset.node = node.comfyClass;
    this.#root.style.minHeight = `${view.least - 2 * MARGIN}px`;
    passGesturesToCanvas(this.#root);
    const widget = node.addDOMWidget("qwen_fast_report", "qwen_fast_report", this.#root, {
      serialize: false, // for the API prompt
      hideOnZoom: false,
      hideInPanel: true,
      margin: MARGIN,
      getMinHeight: () => view.least,
    });
    widget.serialize = false; // for the workflow
    keepFromPromotion(node, widget, this.#root);
    node.setSize([Math.max(node.size[0], view.width), node.computeSize()[1] + view.height - view.least]);
    this.show(undefined, { earlier: false });
  }

  show(report, { earlier }) {
    const state = !report ? "empty" : earlier ? "earlier" : "current";
    const parts = report ? this.#view.render(report) : [t("Run the workflow to see the report.")];
    if (state === "earlier") parts.unshift(element("span", "qf-tag", t("Earlier prompt")));
    this.#root.dataset.state = state;
    this.#content.replaceChildren(...parts);
  }
}
