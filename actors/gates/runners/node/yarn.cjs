// Yarn starts scripts with `process.execPath`, which bypasses the `node` shim. A script that replaces NODE_OPTIONS
// would then lose the preload, so Yarn gets a launcher that restores it.
const { mkdtempSync, writeFileSync } = require("node:fs");
const { join } = require("node:path");
const { REPORTS_DIRECTORY } = require("./result_stream.cjs");

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

exports.matches = (script) => /\/yarn(pkg)?(-[\w.-]+)?(\.c?js)?$/.test(script);

exports.install = () => {
  const launcher = join(mkdtempSync(join(REPORTS_DIRECTORY, "yarn-")), "node");
  const words = [join(__dirname, "../node.bash"), process.execPath].map(quoteForShell);
  writeFileSync(launcher, `#!/usr/bin/env bash\nsource ${words.join(" ")} "$@"\n`, { mode: 0o755 });
  process.execPath = launcher;
};
