// `node run.mjs GLUE COUNT` calls each export of the module, of which there must be COUNT.
// A check fails by throwing. One that never ends makes Node.js exit with an error too.
import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const [glue, count] = process.argv.slice(2);
const exported = createRequire(import.meta.url)(resolve(glue));
const checks = Object.entries(exported).filter(([name]) => !name.startsWith("_"));
assert.equal(checks.length, Number(count), "the number of checks");
for (const [name, check] of checks) {
  await check();
  console.log(`ok ${name}`);
}
