// @ts-check
// One build, with its live log.

/** @import { BuildInfo, LogEntry } from "#api" */
/** @import { Page, Visit } from "../widgets/types.js" */

import { call, get, path } from "../api.js";
import { h, patch } from "../dom.js";
import { ago } from "../format.js";
import { live } from "../live.js";
import { badge, facts, heading, muted, notice, panel } from "../parts.js";
import { createAction } from "../sandbox/create.js";
import { action, messageOf } from "../widgets/dialogs.js";
import { block, plainOutput } from "../widgets/text.js";

const KEPT_ENTRIES = 5000;
const RETRY_MS = 2000;

/** @param {Visit} visit */
export function buildPage({ item: id, leaving }) {
  /** @type {HTMLElement | undefined} */
  let log;
  const cancel = () => action("Stop", `build ${id}`, () => ({
    consequence: "The build ends, and the template keeps its earlier version.",
    act: () => call("POST", path`/builds/${id}/cancel`).then(view.refresh),
  }), "danger");
  /** @param {BuildInfo} build */
  function draw(build) {
    if (!log) view.element.after((log = logPanel(id, leaving)));
    return [
      heading(`Build of ${build.name}`, badge(build.status),
        h("span", { class: "actions" },
          build.status === "building" && cancel(),
          build.status === "ready" && createAction(`${build.name}@${build.release_id}`))),
      build.error && notice("bad", "The build failed.", plainOutput(build.error)),
      panel("Details", null, facts({
        "Started": ago(build.created_at),
        "Finished": build.finished_at && ago(build.finished_at),
        "Steps": `${build.steps_run} run, ${build.steps_cached} cached`,
        "Failed line": build.failed_line,
      })),
    ];
  }
  /** @param {AbortSignal} signal */
  const load = (signal) => get(path`/builds/${id}`, {}, signal);
  const view = live(leaving, load, draw);
  return [view.element];
}

/**
 * @param {string} id
 * @param {AbortSignal} leaving
 */
function logPanel(id, leaving) {
  const [text, status] = [block("Log", null), h("span", { role: "status" })];
  /** @param {LogEntry[]} entries */
  function append(entries) {
    const isAtEnd = text.scrollTop + text.clientHeight >= text.scrollHeight - 2;
    for (const entry of entries) {
      const line = plainOutput(entry.text);
      text.append(entry.kind === "output" ? line : h("b", null, line));
    }
    while (text.childNodes.length > KEPT_ENTRIES) text.firstChild.remove();
    if (isAtEnd) text.scrollTop = text.scrollHeight;
  }
  async function follow() {
    /** @type {string | null} */
    let cursor = "";
    while (cursor !== null && !leaving.aborted) {
      try {
        /** @type {Page<LogEntry>} */
        const page = await get(path`/builds/${id}/log`, { cursor, wait: true }, leaving);
        append(page.items);
        cursor = page.next_cursor;
        patch(status, muted(cursor === null ? "Complete" : "Following"));
      } catch (error) {
        patch(status, muted(`${messageOf(error)} Trying again.`));
        await new Promise((resume) => setTimeout(resume, RETRY_MS));
      }
    }
  }
  follow();
  return panel("Build log", status, text);
}
