// The widget that holds a node's report. It is in neither saved workflows nor API prompts.

import { element } from "./elements.js";
import { passGesturesToCanvas } from "./gestures.js";
import { t } from "./translate.js";

const MARGIN = 10;
const TALLEST = 640;

/** A subgraph's node cannot show a report. The frontend offers every widget for that, unless it is disabled. */
function keepFromPromotion(node, widget, root) {
  Object.defineProperty(widget, "disabled", { get: () => node.graph?.isRootGraph === false, set() {} });
  widget.isVisible = () => !widget.hidden && (node.isWidgetVisible?.(widget) ?? true);
  root.addEventListener("contextmenu", (event) => event.stopPropagation()); // that menu offers even a disabled one
}

export class Panel {
  #node;
  #view;
  #root;
  #content = element("div", "qf-content");
  #report;
  #fitted = false;

  constructor(node, view) {
    this.#node = node;
    this.#view = view;
    this.#root = element("div", view.brief ? "qwen-fast qf-brief" : "qwen-fast", this.#content);
    this.#root.dataset.node = node.comfyClass;
    passGesturesToCanvas(this.#root);
    const widget = node.addDOMWidget("qwen_fast_report", "qwen_fast_report", this.#root, {
      serialize: false, // for the API prompt
      hideOnZoom: false,
      hideInPanel: true,
      margin: MARGIN,
      getMinHeight: () => view.height,
      getMaxHeight: () => (view.brief ? view.height : undefined),
    });
    widget.serialize = false; // for the workflow
    keepFromPromotion(node, widget, this.#root);
    node.setSize([Math.max(node.size[0], view.width), node.computeSize()[1]]);
    // A panel that is off screen has no size, so fitting waits until it is laid out.
    if (!view.brief) new ResizeObserver(() => requestAnimationFrame(() => this.#fit())).observe(this.#content);
    this.show(undefined, { earlier: false });
  }

  show(output, { earlier }) {
    this.#report = output?.[this.#view.key]?.[0];
    this.#fitted = !this.#report;
    this.#draw(earlier);
  }

  age() {
    this.#draw(true);
  }

  #draw(earlier) {
    const state = !this.#report ? "empty" : earlier ? "earlier" : "current";
    const parts = this.#report ? this.#view.render(this.#report) : [t("Run the workflow to see the report.")];
    if (state === "earlier") parts.unshift(element("span", "qf-tag", t("Earlier prompt")));
    this.#root.dataset.state = state;
    this.#content.replaceChildren(...parts);
    if (this.#view.brief) this.#root.title = this.#content.textContent;
  }

  /** Grows the node once for each report, so that the user can still make it smaller. */
  #fit() {
    if (this.#fitted || !this.#root.clientHeight) return;
    this.#fitted = true;
    const hidden = Math.min(this.#root.scrollHeight, TALLEST) - this.#root.clientHeight;
    if (hidden <= 0) return;
    this.#node.setSize([this.#node.size[0], this.#node.size[1] + hidden]);
    this.#node.setDirtyCanvas(true, true);
  }
}
