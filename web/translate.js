// Translates the panels. The English text is the key into locales/<language>/main.json.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const PLACEHOLDER = /\{(\w+)\}/g;
const SENTENCE_END = /(?<=\.) /g;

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

/**
 * A text from the server. It may be several messages in a row, whose placeholders may hold others.
 * Of all ways to read it, the one that leaves the least English wins, and of those the first.
 */
export function translated(whole) {
  const { qwenFastServer } = locale();
  if (!qwenFastServer || !whole) return whole;
  const messages = Object.entries(qwenFastServer).map(([english, template]) => [pattern(english), template]);
  const best = new Map();
  const left = (parts) => parts.reduce((sum, part) => sum + part.left, 0);

  function* readings(text) {
    yield { text, left: text.length };
    for (const { index } of text.matchAll(SENTENCE_END)) {
      const [first, rest] = [text.slice(0, index), text.slice(index + 1)].map(read);
      yield { text: [first.text, rest.text].join(first.text.endsWith(".") ? " " : ""), left: left([first, rest]) };
    }
    for (const [english, template] of messages) {
      const match = english.exec(text);
      if (!match) continue;
      const filled = template.replace(PLACEHOLDER, (_, name) => read(match.groups[name]).text);
      yield { text: filled, left: left(Object.values(match.groups ?? {}).map(read)) };
    }
  }

  function read(text) {
    if (!best.has(text)) best.set(text, [...readings(text)].reduce((a, b) => (b.left < a.left ? b : a)));
    return best.get(text);
  }

  return read(whole).text;
}

function locale() {
  return translations[app.ui.settings.getSettingValue("Comfy.Locale")] ?? {};
}

/** A reason gets a capital where it starts a sentence. */
function pattern(english) {
  const literal = english.replace(/[.*+?^$()|[\]\\]/g, "\\$&");
  return new RegExp(`^${literal.replace(PLACEHOLDER, "(?<$1>.*?)")}$`, "is");
}
