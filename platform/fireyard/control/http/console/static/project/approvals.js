// @ts-check
// Requests that wait for a person's answer.

/** @import { Approval } from "#api" */
/** @import { Content, Page, Visit } from "../widgets/types.js" */

import { call, get, path } from "../api.js";
import { h } from "../dom.js";
import { ago } from "../format.js";
import { ON_EVENTS, live } from "../live.js";
import { Paging, code, empty, facts, heading, notice, panel } from "../parts.js";
import { action } from "../widgets/dialogs.js";
import { checkbox } from "../widgets/fields.js";
import { block, bytes, sandboxLink, visible } from "../widgets/text.js";

const PAGE_ITEMS = 10;
const SHOWN_BODY_BYTES = 4096;

/** @param {Visit} visit */
export function approvalsPage({ identity, leaving }) {
  const mayAnswer = identity.role === "admin" || identity.can_approve;
  const paging = new Paging();
  /** @param {AbortSignal} signal */
  const load = (signal) => get("/approvals", { cursor: paging.cursor, limit: PAGE_ITEMS }, signal);
  /** @type {(page: Page<Approval>) => Content} */
  const draw = ({ items, next_cursor }) => [
    items.map((approval) =>
      panel(`Approval ${approval.id}`, mayAnswer && answers(approval, view.refresh),
        details(approval))),
    !items.length && panel("Pending", null,
      empty("No request is waiting.", "A request waits here if it matches a policy's ask list.")),
    paging.controls(next_cursor, view.refresh),
  ];
  const view = live(leaving, load, draw, ON_EVENTS);
  return [
    heading("Approvals"),
    mayAnswer ? "" : notice("", "This key cannot answer.", "Use an admin's or an approver's key."),
    view.element,
  ];
}

/** @param {Approval} approval */
function details(approval) {
  const headers = approval.headers.map(([name, value]) => `${name}: ${value}\n`).join("");
  const isCut = approval.body_bytes > SHOWN_BODY_BYTES;
  return [
    facts({
      "Request": requestLine(approval),
      "Sandbox": sandboxLink(approval.sandbox),
      "Rule": approval.rule,
      "Expires": ago(approval.expires_at),
      "Credentials": approval.credentials.join(", "),
      "Body": bytes(approval.body_bytes),
    }),
    isCut && notice("warn", "Only the start of the body is shown.", "The whole body is sent."),
    block("Headers and body", visible(`${headers}\n${approval.body}`)),
  ];
}

/**
 * @param {Approval} approval
 * @param {() => unknown} refresh
 */
function answers(approval, refresh) {
  /** @param {{ allow: boolean, remember?: boolean }} json */
  const answer = (json) => call("POST", path`/approvals/${approval.id}`, { json }).finally(refresh);
  return h("span", { class: "actions" },
    action("Deny", `request ${approval.id}`, () => ({
      consequence: [requestLine(approval), " is not sent. The sandbox gets a 403 response."],
      act: () => answer({ allow: false }),
    }), "danger"),
    action("Allow", `request ${approval.id}`, () => ({
      consequence: [requestLine(approval), " is sent now, which cannot be undone."],
      fields: checkbox(
        "Also allow this sandbox's later requests with this method and path, whatever their body",
        "remember"),
      act: (form) => answer({ allow: true, remember: form.has("remember") }),
    }), "primary"));
}

/** @param {Approval} approval */
const requestLine = ({ method, url }) => code(visible(`${method} ${url}`));
