// The module that `--reporter` names. vitest evaluates it as an ES module, so it cannot be the adapter itself.
import { createRequire } from "node:module";

export default createRequire(import.meta.url)("./vitest.cjs").Reporter;
