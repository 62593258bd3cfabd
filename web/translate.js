// Translates the panels. The English text is the key into locales/<language>/main.json.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const PLACEHOLDER = /\{(\w+)\}/g;

let translations = {};

export async function loadTranslations() {
  try {
    translations = await (await api.fetchApi("/i18n")).json();
  } catch {
    translations = {}; // An older ComfyUI has no such route, and the panels stay in English.
  }
}

/** One of the panels' own phrases. */
export function t(text, values = {}) {
  return (locale().qwenFast?.[text] ?? text).replace(PLACEHOLDER, (_, name) => values[name]);
}

/** A text from the server. Its placeholders are already filled, perhaps with other such texts. */
export function translated(text) {
  for (const [english, template] of Object.entries(locale().qwenFastServer ?? {})) {
    const match = pattern(english).exec(text);
    if (match) return template.replace(PLACEHOLDER, (_, name) => translated(match.groups[name]));
  }
  return text;
}

function locale() {
  return translations[app.ui.settings.getSettingValue("Comfy.Locale")] ?? {};
}

function pattern(english) {
  const literal = english.replace(/[.*+?^$()|[\]\\]/g, "\\$&");
  return new RegExp(`^${literal.replace(PLACEHOLDER, "(?<$1>.+)")}$`, "s");
}
