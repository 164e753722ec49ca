// The adapter for mocha, which allows only one reporter. It observes the events of mocha's runner instead.
const { createRequire } = require("node:module");
const { resolve } = require("node:path");
const { ResultStream, isNested } = require("./result_stream.cjs");

const OUTCOMES_BY_EVENT = new Map([["pass", "passed"], ["fail", "failed"], ["pending", "skipped"]]);

// `runnable` is a test, a hook, or a placeholder for an error outside any test.
function getTestId(runnable, rootDirectory) {
  const titles = runnable.parent ? runnable.titlePath() : [runnable.title];
  const file = runnable.file ?? runnable.parent?.file;
  return file ? `${resolve(rootDirectory, file)}::${titles.join(" > ")}` : titles.join(" > ");
}

exports.matches = (script) => /\/mocha\/(bin\/_?mocha|lib\/cli\/cli)(\.c?js)?$/.test(script);

exports.install = (script) => {
  const rootDirectory = process.cwd();
  const mocha = createRequire(script)(script.replace(/\/(bin|lib\/cli)\/[^/]+$/, ""));
  const { prototype } = (mocha.default ?? mocha).Runner;
  const { emit } = prototype;
  const streamsByRunner = new Map();
  prototype.emit = function (event, runnable, ...details) {
    if (event === "start" && !isNested()) streamsByRunner.set(this, new ResultStream());
    const stream = streamsByRunner.get(this);
    if (OUTCOMES_BY_EVENT.has(event)) stream?.writeResult(getTestId(runnable, rootDirectory), OUTCOMES_BY_EVENT.get(event));
    if (event === "end" && streamsByRunner.delete(this)) stream.end();
    return emit.call(this, event, runnable, ...details);
  };
};
