// @ts-check
// The project's volumes.

/** @import { VolumeInfo } from "#api" */
/** @import { Column, Visit } from "../widgets/types.js" */

import { call, path } from "../api.js";
import { h } from "../dom.js";
import { ago, count, size } from "../format.js";
import { empty, heading, panel } from "../parts.js";
import { action } from "../widgets/dialogs.js";
import { field, numberOf, textOf } from "../widgets/fields.js";
import { pagedList } from "../widgets/list.js";
import { bytes, sandboxLink } from "../widgets/text.js";

/** @param {Visit} visit */
export function volumesPage({ identity, leaving }) {
  /** @param {object} json */
  const create = (json) => call("POST", "/volumes", { json }).then(list.refresh);
  /** @param {VolumeInfo} volume */
  const actions = ({ name, writer }) =>
    h("span", { class: "actions" },
      writer && action("Save", `volume ${name}`, () => ({
        consequence: "The writer's changes so far are stored, to survive the loss of its host.",
        act: () => call("POST", path`/volumes/${name}/save`).then(list.refresh),
      })),
      action("Clone", `volume ${name}`, () => ({
        consequence: "The new volume starts with the data of this volume's last save.",
        fields: field("Name", "name", { required: true }),
        act: (form) => create({ name: textOf(form, "name"), clone_of: name }),
      })),
      action("Delete", `volume ${name}`, () => ({
        consequence: "The volume's data is lost. Its clones are not affected.",
        act: () => call("DELETE", path`/volumes/${name}`).then(list.refresh),
      }), "danger"));
  /** @type {Column<VolumeInfo>[]} */
  const columns = [
    ["Volume", (volume) => volume.name, "wide"],
    ["Writer", ({ writer }) => (writer ? sandboxLink(writer) : "–"), "whole"],
    ["Readers", ({ readers }) => count(readers.length, "sandbox", "sandboxes"), "whole"],
    ["Size", (volume) => size(volume.size_mib), "number"],
    ["Stored", (volume) => bytes(volume.stored_bytes), "number"],
    ["Saved", (volume) => ago(volume.saved_at), "number"],
    ["Actions", actions, "number"],
  ];
  const list = pagedList({
    leaving, columns,
    route: "/volumes",
    key: (volume) => volume.id,
    empty: () => empty("There are no volumes.", "A volume is a disk that outlives sandboxes."),
  });
  const add = action("Create", "a volume", () => ({
    consequence: "The volume starts empty. Only the data that is written counts as storage.",
    fields: [
      field("Name", "name", { required: true }),
      field("Size in MiB", "size_mib", { type: "number", min: 1 }),
    ],
    act: (form) => create({ name: textOf(form, "name"), size_mib: numberOf(form, "size_mib") }),
  }), "primary");
  return [
    heading("Volumes", h("span", { class: "actions" }, add)),
    panel(`Project ${identity.project}`, null, list.element),
  ];
}
