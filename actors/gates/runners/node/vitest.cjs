// The adapter for vitest. The built-in reporters report a `test.fails` that throws as an ordinary pass, and the
// `--reporter` flag would replace the project's reporters, so the flag is used only for versions before 3.
const { existsSync, readdirSync, readFileSync, statSync } = require("node:fs");
const { createRequire } = require("node:module");
const { dirname, join } = require("node:path");
const { pathToFileURL } = require("node:url");
const { ResultStream, isNested } = require("./result_stream.cjs");

const ENTRY_POINT = "/vitest/vitest.mjs";
const MAX_WRAPPER_BYTES = 64 * 1024;
const VITEST_IMPORT = /\b(from|import\s*\(?)\s*["']vitest\/(node|vitest\.mjs)["']/;

function getOutcome(task) {
  if (task.result?.state === "fail") return "failed";
  return task.result?.state === "pass" && !task.fails ? "passed" : "skipped";
}

class Reporter {
  stream = new ResultStream();

  onTestRunEnd(modules) {
    this.onFinished(modules.map((module) => module.task));
  }

  // vitest 2 calls only this hook, vitest 4 only `onTestRunEnd`, and vitest 3 both.
  onFinished(files = []) {
    if (!this.stream) return;
    for (const file of files) this.writeTask(file, file.filepath, []);
    this.stream.end();
    this.stream = undefined;
  }

  writeTask(task, path, titles) {
    const testId = titles.length ? `${path}::${titles.join(" > ")}` : path;
    const state = task.result?.state;
    if (task.tasks) {
      if (state === "fail" && task.result.errors?.length) this.stream.writeResult(testId, "failed");
      for (const child of task.tasks) this.writeTask(child, path, [...titles, child.name]);
    } else {
      this.stream.writeResult(testId, getOutcome(task), task.result?.note);
    }
  }
}

// Returns the directory of the vitest package that `script` belongs to or imports, or undefined.
function findPackage(script) {
  if (script.endsWith(ENTRY_POINT)) return dirname(script);
  const stats = script && statSync(script);
  if (!stats || !stats.isFile() || stats.size > MAX_WRAPPER_BYTES) return undefined;
  if (!VITEST_IMPORT.test(readFileSync(script, "utf8"))) return undefined;
  return createRequire(script).resolve.paths("vitest").map((directory) => join(directory, "vitest")).find(existsSync);
}

// Returns the path of the bundled chunk that exports the Vitest class, or undefined before vitest 3.
function findClassChunk(packageDirectory) {
  const directory = join(packageDirectory, "dist/chunks");
  const names = existsSync(directory) ? readdirSync(directory).filter((name) => /^cli-api.*\.js$/.test(name)) : [];
  return names.map((name) => join(directory, name)).find((path) => /^export .*\bVitest\b/m.test(readFileSync(path, "utf8")));
}

// vitest imports the same module, and then loads its configuration, so this import completes first.
async function addReporterToClass(chunkPath) {
  const { prototype } = Object.values(await import(pathToFileURL(chunkPath))).find((value) => value?.name === "Vitest");
  const { report } = prototype;
  prototype.report = function (hookName, ...hookArguments) {
    if (hookName === "onInit" && !isNested()) this.reporters.push(new Reporter());
    return report.call(this, hookName, ...hookArguments);
  };
}

function addReporterFlag() {
  const hasFlag = (flag) => process.argv.some((argument) => argument.startsWith(flag));
  if (!hasFlag("--reporter")) {
    if (hasFlag("--outputFile")) return; // The config file's reporter writes that file.
    process.argv.push("--reporter=default");
  }
  process.argv.push(`--reporter=${join(__dirname, "vitest_reporter.mjs")}`);
}

exports.Reporter = Reporter;

exports.matches = (script) => findPackage(script) !== undefined;

exports.install = (script) => {
  const chunkPath = findClassChunk(findPackage(script));
  if (chunkPath) addReporterToClass(chunkPath);
  else if (script.endsWith(ENTRY_POINT)) addReporterFlag();
};
