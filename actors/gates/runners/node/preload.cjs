// Preloaded by every node process that a gate starts, so it must not change one that runs no tests.
//
// An adapter exports `matches(script)` and `install(script)`, where `script` is the real path of the entry point,
// or "" if there is none.
const { existsSync, realpathSync } = require("node:fs");
const { isMainThread } = require("node:worker_threads");
const { isNested } = require("./result_stream.cjs");

const ADAPTER_NAMES = ["node_test", "jest", "vitest", "mocha", "ava", "playwright", "yarn"];

if (isMainThread && !isNested()) {
  const script = existsSync(process.argv[1] ?? "") ? realpathSync(process.argv[1]) : "";
  for (const name of ADAPTER_NAMES) {
    const adapter = require(`./${name}.cjs`);
    if (adapter.matches(script)) adapter.install(script);
  }
}
