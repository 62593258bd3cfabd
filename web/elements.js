// What the views are made of. Strings only ever become text nodes: they hold file names and error messages.

import { t, translated } from "./translate.js";

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (text, onclick) => Object.assign(element("button", "", text), { onclick });
export const line = (className, ...facts) => element("div", className, facts.filter(Boolean).join(" · "));
export const note = (...children) => element("div", "qf-note", ...children);
export const state = (name, text) => element("span", `qf-state qf-${name}`, text);
export const fix = (text) => text && element("div", "qf-fix", element("b", "", t("Fix:")), " ", translated(text));
export const why = (cause) => element("div", "qf-why", translated(cause.reason), fix(cause.fix));
