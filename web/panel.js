// The widget that holds a node's report. It is in neither saved workflows nor API prompts.

import { t } from "./translate.js";
import { element } from "./views.js";

const MARGIN = 10;
const TALLEST = 640;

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
    this.#root = element("div", view.oneLine ? "qwen-fast qf-one-line" : "qwen-fast", this.#content);
    const widget = node.addDOMWidget("qwen_fast_report", "qwen_fast_report", this.#root, {
      serialize: false, // for the API prompt
      hideOnZoom: false,
      hideInPanel: true,
      margin: MARGIN,
      getMinHeight: () => view.height,
      getMaxHeight: () => (view.oneLine ? view.height : undefined),
    });
    widget.serialize = false; // for the workflow
    node.setSize([Math.max(node.size[0], view.width), node.computeSize()[1]]);
    // A panel that is off screen has no size, so fitting waits until it is laid out.
    if (!view.oneLine) new ResizeObserver(() => requestAnimationFrame(() => this.#fit())).observe(this.#content);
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
    if (state === "earlier") parts.unshift(element("span", "qf-earlier", t("Earlier prompt")));
    this.#root.dataset.state = state;
    this.#content.replaceChildren(...parts);
    if (this.#view.oneLine) this.#root.title = this.#content.textContent;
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
