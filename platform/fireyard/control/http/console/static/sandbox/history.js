// @ts-check
// A sandbox's steps. A sandbox without history has only its command log.

/** @import { LoggedCommand, Step } from "#api" */
/** @import { Column, Page } from "../widgets/types.js" */
/** @import { Tab } from "./tabs.js" */

import { get, path } from "../api.js";
import { h } from "../dom.js";
import { clock } from "../format.js";
import { live } from "../live.js";
import { badge, code, empty, facts, muted, notice, panel } from "../parts.js";
import { pagedList } from "../widgets/list.js";
import { block, plainOutput, visible } from "../widgets/text.js";
import { forkAction, rollbackAction } from "./actions.js";
import { fileChanges } from "./diff.js";

const RESTORABLE = ["pending", "uploading", "stored"];

/** @param {Tab} tab */
export function historyTab(tab) {
  const step = tab.query.get("step");
  if (step !== null) return stepView(tab, step);
  return [panel("Steps", null, stepList(tab)), panel("Command log", null, commandLog(tab))];
}

/** @param {Tab} tab */
function stepList({ id, leaving, link }) {
  /** @type {Column<Step>[]} */
  const columns = [
    ["Step", ({ step }) => link(`Step ${step}`, { step: String(step) }), "whole"],
    ["UTC", (step) => clock(step.ended_at), "whole muted"],
    ["Command", (step) => commandOf(step), "wide"],
    ["Exit code", exitCodeOf, "number"],
    ["Status", statusOf, "whole"],
  ];
  return pagedList({
    leaving, columns,
    route: path`/sandboxes/${id}/history`,
    key: (step) => String(step.step),
    empty: () => empty("There are no steps.", "Only a sandbox created with history saves steps."),
  }).element;
}

/** @param {Tab} tab */
function commandLog({ id, leaving }) {
  /** @type {Column<LoggedCommand>[]} */
  const columns = [
    ["UTC", (command) => clock(command.started_at), "whole muted"],
    ["User", (command) => command.user, "whole"],
    ["Command", commandOf, "wide"],
    ["Exit code", exitCodeOf, "number"],
  ];
  return pagedList({
    leaving, columns,
    route: path`/sandboxes/${id}/command-log`,
    key: (command) => command.id,
    empty: () => empty("No command has run."),
  }).element;
}

/**
 * @param {Tab} tab
 * @param {string} number
 */
function stepView({ id, sandbox, leaving, link }, number) {
  const changes = h("div");
  /** @param {AbortSignal} signal */
  const load = (signal) =>
    get(path`/sandboxes/${id}/history`, { cursor: number, limit: 1 }, signal);
  /** @param {Page<Step>} page */
  function draw({ items: [step], next_cursor: next }) {
    if (String(step?.step) !== number) return empty(`There is no step ${number}.`);
    const isRestorable = RESTORABLE.includes(step.status);
    const previous = step.previous ?? null;
    if (isRestorable && previous !== null && !changes.firstChild) {
      changes.append(fileChanges(id, previous, step.step, leaving));
    }
    const tools = h("span", { class: "actions" },
      previous !== null && link("Previous step", { step: String(previous) }),
      next !== null && link("Next step", { step: next }),
      isRestorable && forkAction(id, step.step),
      isRestorable && sandbox() &&
        rollbackAction(id, `step ${number}`, { step: step.step }, clock(step.ended_at)));
    return panel(`Step ${number}`, tools, details(step));
  }
  return [live(leaving, load, draw).element, changes];
}

/** @param {Step} step */
function details(step) {
  return [
    step.problem && notice("warn", "Not stored.", step.problem),
    step.overlaps_with.length > 0 &&
      notice("", "Other commands ran at the same time.", "The step includes their changes."),
    facts({
      "Command": commandOf(step),
      "Exit code": exitCodeOf(step),
      "Ran as": step.user && `${step.user}, in ${visible(step.cwd ?? "")}`,
      "Ended": clock(step.ended_at),
      "Status": statusOf(step),
      "Egress": step.egress.length > 0 && step.egress.map(({ is_allowed, method, host }) =>
        h("p", null, badge(is_allowed ? "allowed" : "refused"), ` ${method ?? ""} ${host}`)),
    }),
    step.output && block("Output", plainOutput(step.output)),
  ];
}

/** @param {{ command?: string | null }} run */
const commandOf = ({ command }) => (command ? code(visible(command)) : muted("At create"));

/** @param {{ exit_code?: number | null }} run */
const exitCodeOf = ({ exit_code: exitCode }) =>
  h("span", { class: exitCode ? "bad" : "" }, exitCode ?? "–");

/** @param {Step} step */
const statusOf = (step) =>
  h("span", { class: "badges" }, badge(step.status), step.is_abandoned && badge("abandoned"));
