// The adapter for jest. Its reporter streams the results of each test file as soon as the file has run.
const { readFileSync } = require("node:fs");
const Module = require("node:module");
const { ResultStream, isNested } = require("./result_stream.cjs");

// jest 28 and 29 have `test.failing` but omit it from results, so the source decides. A computed title can be any test.
function isFailingInSource(source, title) {
  const marks = source.matchAll(/\b(?:it|test|only|concurrent)\.failing\b(?:\(\s*(["'`])([^\\$]*?)\1\s*,)?/g);
  return [...marks].some((mark) => mark[2] === undefined || mark[2] === title);
}

function getOutcome(test, source) {
  if (test.status === "failed") return "failed";
  return test.status === "passed" && !(test.failing ?? isFailingInSource(source, test.title)) ? "passed" : "skipped";
}

module.exports = class {
  onRunStart() {
    this.stream = new ResultStream();
  }

  onTestResult(_, { testFilePath, testResults, testExecError, failureMessage }) {
    const source = readFileSync(testFilePath, "utf8");
    for (const test of testResults) {
      const outcome = getOutcome(test, source);
      this.stream.writeResult(`${testFilePath}::${[...test.ancestorTitles, test.title].join(" > ")}`, outcome);
    }
    if ((testExecError || failureMessage) && testResults.every((test) => test.status !== "failed")) {
      this.stream.writeResult(testFilePath, "failed");
    }
  }

  onRunComplete() {
    this.stream?.end();
  }
};

// Wrappers such as react-scripts run jest in their own process, so any script can be jest.
module.exports.matches = () => true;

module.exports.install = () => {
  const { _load: loadModule } = Module;
  Module._load = function (request, parent, ...details) {
    const exported = loadModule.call(this, request, parent, ...details);
    if (request !== "jest-config" || !parent?.filename?.includes("/@jest/core/")) return exported;
    return { ...exported, readConfigs: (...configArguments) => addReporter(exported.readConfigs(...configArguments)) };
  };
};

function addReporter(configs) {
  if (configs instanceof Promise) return configs.then(addReporter); // Synchronous before jest 26.
  if (isNested()) return configs;
  const reporters = [...(configs.globalConfig.reporters ?? [["default", {}]]), [__filename, {}]];
  return { ...configs, globalConfig: Object.freeze({ ...configs.globalConfig, reporters }) };
}
