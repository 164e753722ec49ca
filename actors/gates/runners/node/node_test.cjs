// The adapter for `node --test`. Its reporters are fixed at start-up, so the process is started again with one more.
const { spawnSync } = require("node:child_process");
const { join } = require("node:path");
const { markNested } = require("./result_stream.cjs");

exports.matches = () => process.execArgv.includes("--test") && process.allowedNodeEnvironmentFlags.has("--test-reporter");

exports.install = () => {
  // Reporters and destinations pair up in order, and the command may specify more of each.
  const options = [process.env.NODE_OPTIONS, ...process.execArgv].join(" ");
  const flags = [];
  if (!options.includes("--test-reporter")) flags.push("--test-reporter=spec");
  if (!options.includes("--test-reporter-destination")) flags.push("--test-reporter-destination=stdout");
  flags.push(`--test-reporter=${join(__dirname, "node_test_reporter.mjs")}`, "--test-reporter-destination=stderr");
  markNested();
  const nodeArguments = [...process.execArgv, ...flags, ...process.argv.slice(1)];
  const { status, signal, error } = spawnSync(process.execPath, nodeArguments, { stdio: "inherit" });
  if (error) throw error;
  if (signal) process.kill(process.pid, signal);
  process.exit(status ?? 1);
};
