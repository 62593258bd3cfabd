// Cards over the canvas, for what belongs to no node in sight: the switch's verdict, its offer, and an error's cause.

import { button, element } from "./elements.js";
import { t } from "./translate.js";

const stack = element("div", "qf-notices");

export class Notice {
  #card = element("div", "qwen-fast");

  constructor(name) {
    this.#card.dataset.notice = name;
    this.#card.role = "status";
  }

  show(...parts) {
    const close = Object.assign(button("×", () => this.hide()), { className: "qf-close", ariaLabel: t("Close") });
    this.#card.replaceChildren(element("div", "qf-content", close, ...parts));
    stack.append(this.#card);
    document.body.append(stack);
  }

  hide() {
    this.#card.remove();
  }
}
