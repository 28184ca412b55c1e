// @ts-check
// A sandbox's checkpoints.

/** @import { CheckpointInfo } from "#api" */
/** @import { Column } from "../widgets/types.js" */
/** @import { Tab } from "./tabs.js" */

import { call, path } from "../api.js";
import { h } from "../dom.js";
import { ago } from "../format.js";
import { empty, panel } from "../parts.js";
import { action } from "../widgets/dialogs.js";
import { pagedList } from "../widgets/list.js";
import { bytes } from "../widgets/text.js";
import { rollbackAction } from "./actions.js";

/** @param {Tab} tab */
export function checkpointsTab({ id, sandbox, leaving }) {
  /** @param {CheckpointInfo} checkpoint */
  const actions = ({ id: checkpoint, name, created_at: createdAt }) =>
    h("span", { class: "actions" },
      sandbox() && rollbackAction(id, name, { checkpoint }, ago(createdAt)),
      action("Delete", `checkpoint ${name}`, () => ({
        consequence: "You can no longer roll back to this checkpoint. No sandbox changes.",
        act: () => call("DELETE", path`/checkpoints/${checkpoint}`).then(list.refresh),
      })));
  /** @type {Column<CheckpointInfo>[]} */
  const columns = [
    ["Name", (checkpoint) => checkpoint.name, "wide"],
    ["Stored", (checkpoint) => bytes(checkpoint.stored_bytes), "number"],
    ["Created", (checkpoint) => ago(checkpoint.created_at), "number"],
    ["Actions", actions, "number"],
  ];
  const list = pagedList({
    leaving, columns,
    route: "/checkpoints",
    query: { sandbox: id },
    key: (checkpoint) => checkpoint.id,
    empty: () => empty("There are no checkpoints.", "Choose Checkpoint at the top of the page."),
  });
  return panel("Checkpoints", null, list.element);
}
