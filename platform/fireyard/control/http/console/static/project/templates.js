// @ts-check
// Templates, and the builds that make them.

/** @import { BuildInfo, TemplateInfo } from "#api" */
/** @import { Column, Visit } from "../widgets/types.js" */

import { call, path } from "../api.js";
import { h } from "../dom.js";
import { ago, size } from "../format.js";
import { badge, empty, heading, panel } from "../parts.js";
import { machine } from "../sandbox-parts.js";
import { createAction } from "../sandbox/create.js";
import { action } from "../widgets/dialogs.js";
import { field, linesOf, textArea, textOf } from "../widgets/fields.js";
import { pagedList } from "../widgets/list.js";

/** @type {Column<BuildInfo>[]} */
const BUILD_COLUMNS = [
  ["Build", ({ id }) => h("a", { class: "id", href: path`#/builds/${id}` }, id), "whole"],
  ["Template", (build) => build.name, "wide"],
  ["Status", (build) => badge(build.status)],
  ["Started", (build) => ago(build.created_at), "number"],
];

/** @param {Visit} visit */
export function templatesPage({ identity, leaving }) {
  /** @param {TemplateInfo} template */
  const actions = (template) =>
    h("span", { class: "actions" },
      createAction(referenceOf(template)),
      (identity.is_operator || !template.shared) && changes(template, templates.refresh));
  /** @type {Column<TemplateInfo>[]} */
  const columns = [
    ["Template", referenceOf, "wide"],
    ["For", (template) => (template.shared ? "Every organisation" : "This project"), "whole"],
    ["Size", (template) => `${machine(template)}, ${size(template.disk_mib)} disk`, "whole"],
    ["Built", (template) => ago(template.created_at), "number"],
    ["Actions", actions, "number"],
  ];
  const templates = pagedList({
    leaving, columns,
    route: "/templates",
    key: (template) => `${template.shared} ${referenceOf(template)}`,
    empty: () => empty("There are no templates."),
  });
  const builds = pagedList({
    leaving,
    route: "/builds",
    columns: BUILD_COLUMNS,
    key: (build) => build.id,
    empty: () => empty("There are no builds.", "Choose Build to start one."),
  });
  return [
    heading("Templates", h("span", { class: "actions" }, buildAction())),
    panel("Templates", null, templates.element),
    panel("Builds", null, builds.element),
  ];
}

/** @param {TemplateInfo} template */
const referenceOf = ({ name, tag }) => `${name}:${tag}`;

function buildAction() {
  return action("Build", "a template", () => ({
    consequence: "When the build succeeds, new sandboxes of this name use the result. " +
      "To copy files into a template, use `fireyard template build`.",
    fields: [
      field("Name", "name", { required: true }),
      textArea("Dockerfile", "dockerfile",
        { required: true, rows: 7, placeholder: "FROM base\nRUN pip install numpy" }),
      textArea("Allow during the build, one entry per line", "allow", { placeholder: "pypi:read" }),
    ],
    async act(form) {
      const allow = linesOf(form, "allow");
      const json = {
        name: textOf(form, "name"),
        dockerfile: form.get("dockerfile"),
        network: allow.length ? { allow } : undefined,
      };
      location.hash = path`#/builds/${(await call("POST", "/builds", { json })).id}`;
    },
  }), "primary");
}

/**
 * @param {TemplateInfo} template
 * @param {() => unknown} refresh
 */
function changes(template, refresh) {
  const { name, shared, release_id: version } = template;
  const reference = referenceOf(template);
  const whose = shared ? "every organisation" : "this project";
  return [
    action("Tag", reference, () => ({
      consequence: `For ${whose}, the tag will mean this version, even if it now means another.`,
      fields: field("Tag", "tag", { required: true, placeholder: "stable" }),
      act: (form) => call("PUT", path`/templates/${`${name}:${textOf(form, "tag")}`}`,
        { json: { target: `${name}@${version}`, shared } }).then(refresh),
    })),
    action("Delete", reference, () => ({
      consequence: `For ${whose}, creates that name this tag will fail. ` +
        "Existing sandboxes and checkpoints are not affected.",
      act: () => call("DELETE", path`/templates/${reference}?shared=${shared}`).then(refresh),
    }), "danger"),
  ];
}
