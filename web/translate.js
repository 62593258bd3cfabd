// Translates the panels' own words. The English text is the key into `qwenFast` in locales/<language>/main.json.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

let translations = {};

export async function loadTranslations() {
  try {
    translations = await (await api.fetchApi("/i18n")).json();
  } catch {
    translations = {}; // An older ComfyUI has no such route, and the panels stay in English.
  }
}

export function t(text, values = {}) {
  const language = app.ui.settings.getSettingValue("Comfy.Locale");
  const template = translations[language]?.qwenFast?.[text] ?? text;
  return template.replace(/\{(\w+)\}/g, (_, name) => values[name]);
}
