import js from "@eslint/js";
import globals from "globals";

const CONSOLE = "platform/fireyard/control/http/console/static";
// These files predate ESLint and tsc, and are exempt from both.
const EXEMPT = [
  "api", "confirm", "dom", "egress", "format", "host", "host-parts", "hosts", "live", "main",
  "parts", "pools", "quarantine", "sandbox", "sandbox-lookup", "sandbox-parts", "sandboxes",
  "sign-in", "timeline", "terminal/panel", "terminal/shell",
];

/** tsc checks only the files that opt in. */
const optsIn = {
  create: (context) => ({
    Program(node) {
      if (context.sourceCode.text.startsWith("// @ts-check\n")) return;
      context.report({ node, message: "Start the file with `// @ts-check`." });
    },
  }),
};

export default [
  { ignores: [".*/", `${CONSOLE}/vendor/`, ...EXEMPT.map((name) => `${CONSOLE}/${name}.js`)] },
  js.configs.recommended,
  { rules: { "eqeqeq": "error", "prefer-const": "error" } },
  { files: ["tests/**/*.mjs"], languageOptions: { globals: globals.node } },
  {
    files: [`${CONSOLE}/**/*.js`],
    languageOptions: { globals: globals.browser },
    plugins: { types: { rules: { "opts-in": optsIn } } },
    rules: { "types/opts-in": "error", "max-len": ["error", 100] },
  },
];
