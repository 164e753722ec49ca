// A test run's pipe to the collector. It has no path once open, and child processes do not inherit it.
const { execFileSync } = require("node:child_process");
const { openSync, closeSync, unlinkSync, writeFileSync } = require("node:fs");
const { join } = require("node:path");

const REPORTS_DIRECTORY = join(__dirname, "../../reports");
const PRELOAD_OPTION = ` --require "${join(__dirname, "preload.cjs")}"`;
// Bound at start-up, because tests can mock it.
const encodeJson = JSON.stringify;
// Replaces lone surrogates, which are invalid in the collector's JSON.
const toValidText = (text) => (typeof text === "string" ? Buffer.from(text).toString() : "");

// Returns whether a test started this runner. Such a runner often fails on purpose, and is not reported.
const isNested = () => Boolean(process.env.SHIPFOLD_NESTED);

// Marks the processes that this one starts as nested, and returns a function that reverts the mark.
function markNested() {
  const nodeOptions = process.env.NODE_OPTIONS ?? "";
  process.env.SHIPFOLD_NESTED = "1";
  process.env.NODE_OPTIONS = ` ${nodeOptions}`.replace(PRELOAD_OPTION, "").trim();
  if (!process.env.NODE_OPTIONS) delete process.env.NODE_OPTIONS;
  return () => {
    delete process.env.SHIPFOLD_NESTED;
    process.env.NODE_OPTIONS = nodeOptions;
  };
}

class ResultStream {
  #descriptor;
  #resultCount = 0;
  #unmarkNested = markNested();

  constructor() {
    const name = `node-${process.pid}-${require("node:crypto").randomUUID()}.jsonl`;
    const path = join(REPORTS_DIRECTORY, "streams", name);
    execFileSync("/bin/sh", ["-c", 'command -p mkfifo "$0"', path]);
    writeFileSync(join(REPORTS_DIRECTORY, "control"), `${name}\n`);
    this.#descriptor = openSync(path, "w");
    unlinkSync(path);
    this.#writeRecord("start");
  }

  writeResult(testId, outcome, skipReason) {
    this.#resultCount += 1;
    this.#writeRecord([toValidText(testId), outcome, toValidText(skipReason)]);
  }

  end() {
    this.#writeRecord(this.#resultCount);
    closeSync(this.#descriptor);
    this.#unmarkNested();
  }

  #writeRecord(record) {
    writeFileSync(this.#descriptor, `${encodeJson(record)}\n`);
  }
}

module.exports = { REPORTS_DIRECTORY, ResultStream, isNested, markNested };
