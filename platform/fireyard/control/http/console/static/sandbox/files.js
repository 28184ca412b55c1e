// @ts-check
// Browsing, uploading and downloading a sandbox's files.

/** @import { FileEntry } from "#api" */
/** @import { Column } from "../widgets/types.js" */
/** @import { Tab } from "./tabs.js" */

import { call, path, request } from "../api.js";
import { h } from "../dom.js";
import { ago } from "../format.js";
import { ON_REQUEST } from "../live.js";
import { button, empty, muted, panel } from "../parts.js";
import { action, messageOf, report } from "../widgets/dialogs.js";
import { field, textOf } from "../widgets/fields.js";
import { pagedList } from "../widgets/list.js";
import { bytes, visible } from "../widgets/text.js";

// A browser holds the whole file before it saves the file.
const DOWNLOAD_BYTES = 2 ** 30;
const SAVE_MS = 60_000;
const WAITING_MS = 250;

/**
 * A request for files wakes a sandbox and counts as activity, so the list never refreshes itself.
 * @param {Tab} tab
 */
export function filesTab(tab) {
  const isRunning = () => tab.sandbox()?.state === "running";
  if (isRunning()) return browser(tab);
  const waiting = panel("Files", null,
    empty("The sandbox is not running.", "Resume the sandbox to see its files."));
  const timer = setInterval(() => {
    if (!isRunning()) return;
    clearInterval(timer);
    waiting.replaceWith(browser(tab));
  }, WAITING_MS);
  tab.leaving.addEventListener("abort", () => clearInterval(timer));
  return waiting;
}

/** @param {Tab} tab */
function browser({ id, query, leaving, link, go }) {
  const folder = query.get("path") ?? ".";
  /** @param {FileEntry} entry */
  function name(entry) {
    const text = h("bdi", null, visible(baseName(entry.path)));
    if (entry.type === "directory") return link([text, "/"], { path: entry.path });
    if (entry.type !== "symlink") return text;
    return [link(text, { path: entry.path }), muted(` → ${visible(entry.target ?? "")}`)];
  }
  /** @type {Column<FileEntry>[]} */
  const columns = [
    ["Name", name, "wide"],
    ["Owner", (entry) => entry.owner, "whole"],
    ["Mode", (entry) => entry.mode.toString(8), "number"],
    ["Size", (entry) => entry.type === "file" && bytes(entry.size), "number"],
    ["Modified", (entry) => ago(entry.modified_at), "number"],
    ["Actions", (entry) => entry.type === "file" && downloadButton(id, entry), "number"],
  ];
  const list = pagedList({
    leaving, columns,
    route: path`/sandboxes/${id}/files/list`,
    query: { path: folder },
    key: (entry) => entry.path,
    empty: () => empty("This directory is empty."),
    refreshing: ON_REQUEST,
  });
  /** @param {SubmitEvent} event */
  function onsubmit(event) {
    event.preventDefault();
    const form = new FormData(/** @type {HTMLFormElement} */ (event.target));
    go({ path: textOf(form, "path") ?? "." });
  }
  const tools = h("form", { role: "search", onsubmit },
    h("input", { name: "path", value: folder, "aria-label": "Directory", "data-key": "path" }),
    button("Up", () => go({ path: parentOf(folder) })),
    button("Refresh", () => go({ path: folder })),
    uploadAction(id, folder, list.refresh));
  return panel("Files", tools, list.element);
}

/** @param {string} file */
const baseName = (file) => file.slice(file.lastIndexOf("/") + 1);

/** @param {string} folder */
function parentOf(folder) {
  if (!folder.startsWith("/") || folder.endsWith("..")) return `${folder}/..`;
  return folder.replace(/\/+[^/]+\/*$/, "") || "/";
}

/**
 * @param {string} id
 * @param {string} folder
 * @param {() => unknown} refresh
 */
function uploadAction(id, folder, refresh) {
  return action("Upload", "files", () => ({
    consequence: `Each file goes into ${visible(folder)}, and replaces a file of the same name.`,
    fields: field("Files", "files", { type: "file", multiple: true, required: true }),
    async act(form) {
      for (const body of /** @type {File[]} */ (form.getAll("files"))) {
        const target = `${folder}/${body.name}`;
        await call("PUT", path`/sandboxes/${id}/files?path=${target}`, { body }).finally(refresh);
      }
    },
  }));
}

/**
 * @param {string} id
 * @param {FileEntry} entry
 */
function downloadButton(id, entry) {
  const name = baseName(entry.path);
  async function download() {
    if (entry.size > DOWNLOAD_BYTES) {
      throw new Error(`The limit here is ${bytes(DOWNLOAD_BYTES)}. Use \`fireyard sandbox cp\`.`);
    }
    const route = path`/sandboxes/${id}/files?path=${entry.path}`;
    const response = /** @type {Response} */ (await request("GET", route));
    // The URL has the console's origin, so the browser must never show the file as a page.
    const file = new Blob([await response.blob()], { type: "application/octet-stream" });
    const href = URL.createObjectURL(file);
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), SAVE_MS);
  }
  /** @param {unknown} error */
  const explain = (error) => report(`Cannot download ${visible(name)}`, messageOf(error));
  return button("Download", () => download().catch(explain), { "aria-label": `Download ${name}` });
}
