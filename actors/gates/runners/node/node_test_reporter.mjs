// A reporter for node's test runner. The built-in JUnit reporter names no file, and counts a file with no test as a pass.
import { resolve } from "node:path";
import { ResultStream } from "./result_stream.cjs";

// A directive is present with any value but false: its reason can be the empty string.
const isSet = (directive) => directive !== undefined && directive !== false;

export default async function* (events) {
  const stream = new ResultStream();
  const namesByFile = new Map(); // The name of each file's latest test, preceded by its enclosing suites.
  for await (const { type, data } of events) {
    if (!data?.file || data.name === undefined) continue;
    const file = data.file.replace(/^file:\/\//, "");
    const names = [...(namesByFile.get(file) ?? []).slice(0, data.nesting), data.name];
    if (type === "test:start") namesByFile.set(file, names);
    if (type !== "test:pass" && type !== "test:fail") continue;
    let outcome = type === "test:pass" ? "passed" : "failed";
    if (isSet(data.skip) || isSet(data.todo) || (outcome === "passed" && isSet(data.expectFailure))) outcome = "skipped";
    if (data.nesting === 0 && resolve(data.name) === resolve(file)) {
      if (outcome === "failed") stream.writeResult(file, outcome);
    } else if (data.details?.type !== "suite" || data.details.error?.failureType === "hookFailed") {
      stream.writeResult(`${file}::${names.join(" > ")}`, outcome, data.skip);
    }
  }
  stream.end();
}
