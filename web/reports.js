// Asks the server for the reports of the workflow on screen. All that is kept here is which prompts were its own.
// The editor's node outputs would not do: they go to whichever workflow is open, and a reload loses them.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const REMEMBERED = 100; // prompts of one workflow, queued or done

/** Neither is enough alone: templates share ids, and the paths of unsaved workflows are used again. */
function storageKey() {
  return `QwenFast.Prompts ${app.extensionManager?.workflow?.activeWorkflow?.path} ${rootGraph()?.id}`;
}

const unstored = new Map();
const promptsUnder = (key) => unstored.get(key) ?? JSON.parse(sessionStorage.getItem(key)) ?? [];

/** The storage may be full. The prompt is in the queue by now, so that must not look like its failure. */
function store(key, prompts) {
  try {
    sessionStorage.setItem(key, JSON.stringify(prompts));
    unstored.delete(key);
  } catch {
    unstored.set(key, prompts);
  }
}

export const rootGraph = () => app.rootGraph ?? app.graph;
export const isOwnPrompt = (id) => promptsUnder(storageKey()).includes(id);

/** `onQueued` is for a prompt that ends before the server's reply has arrived. */
export function rememberPrompts(onQueued) {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (...args) {
    const key = storageKey();
    const reply = await queuePrompt.apply(this, args);
    store(key, [...promptsUnder(key), reply.prompt_id].slice(-REMEMBERED));
    onQueued();
    return reply;
  };
}

export const NO_REPORTS = { nodes: {}, switch: [], ran_on_stock: false };

export async function fetchReports() {
  const prompts = promptsUnder(storageKey());
  if (prompts.length === 0) return NO_REPORTS;
  return (await api.fetchApi(`/qwen_fast/reports?prompts=${prompts.join(",")}`)).json();
}
