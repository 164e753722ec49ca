// The adapter for Playwright. Its reporter streams each test's outcome, in addition to the project's reporters.
const { ResultStream } = require("./result_stream.cjs");

function getOutcome(test) {
  if (!test.ok()) return "failed";
  return test.outcome() !== "skipped" && test.expectedStatus === "passed" ? "passed" : "skipped";
}

module.exports = class {
  printsToStdio() {
    return false;
  }

  onBegin(_, suite) {
    delete process.env.PW_TEST_REPORTER; // A run that a test starts must not report.
    this.suite = suite;
    this.stream = new ResultStream();
  }

  onEnd() {
    for (const test of this.suite?.allTests() ?? []) {
      const [, , , ...titles] = test.titlePath(); // Omits the root, the project and the file.
      const skipReason = test.annotations.find((annotation) => annotation.type === "skip")?.description;
      this.stream.writeResult(`${test.location.file}::${titles.join(" > ")}`, getOutcome(test), skipReason);
    }
    this.stream?.end();
  }
};

module.exports.matches = (script) => /\/(@playwright\/test|playwright)\/cli\.js$/.test(script);

module.exports.install = () => {
  process.env.PW_TEST_REPORTER ||= __filename;
};
