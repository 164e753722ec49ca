// The adapter for ava, which has no reporter interface. It observes the state changes of each run instead.
const { fileURLToPath, pathToFileURL } = require("node:url");
const { ResultStream } = require("./result_stream.cjs");

const ENTRY_POINT = /(?<=\/ava\/)(entrypoints\/)?cli\.m?js$/;
const FILE_FAILURES = ["hook-failed", "internal-error", "process-exit", "uncaught-exception", "unhandled-rejection", "worker-failed"];

function writeEvent(stream, { type, testFile = "ava", title, skip, todo, knownFailing }) {
  const file = testFile.startsWith("file:") ? fileURLToPath(testFile) : testFile;
  if (type === "test-passed") stream.writeResult(`${file}::${title}`, knownFailing ? "skipped" : "passed");
  else if (type === "test-failed") stream.writeResult(`${file}::${title}`, "failed");
  else if (type === "selected-test" && (skip || todo)) stream.writeResult(`${file}::${title}`, "skipped");
  else if (type === "timeout" || FILE_FAILURES.includes(type)) stream.writeResult(file, "failed");
}

exports.matches = (script) => ENTRY_POINT.test(script);

// ava's entry point imports the same module, and then loads its configuration, so this import completes first.
exports.install = async (script) => {
  const { prototype } = (await import(pathToFileURL(script.replace(ENTRY_POINT, "lib/api.js")))).default;
  const { run } = prototype;
  prototype.run = async function (...runArguments) {
    const stream = new ResultStream();
    const unsubscribe = this.on("run", (event) => {
      const { status } = event.data ?? event; // Emittery 2 wraps an event's data.
      status.on("stateChange", (change) => writeEvent(stream, change.data ?? change));
    });
    const status = await run.apply(this, runArguments);
    unsubscribe();
    await new Promise(setImmediate); // Listeners are called asynchronously.
    stream.end();
    return status;
  };
};
