// Generates src/gen from the server's own definitions.

import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

const proto = "../../proto";
const plugin = { local: "protoc-gen-es", out: "src/gen", opt: ["target=ts", "import_extension=js"] };

rmSync("src/gen", { recursive: true, force: true });
const template = JSON.stringify({ version: "v2", plugins: [plugin] });
execFileSync("buf", ["generate", proto, "--path", `${proto}/sidework/v1`, "--template", template], {
  stdio: "inherit",
});

const modules = readdirSync("src/gen/sidework/v1").map((file) => file.replace(/ts$/, "js"));
writeFileSync("src/gen/v1.ts", modules.map((file) => `export * from "./sidework/v1/${file}";\n`).join(""));

const reasons = [...readFileSync(`${proto}/src/error.rs`, "utf8").matchAll(/^ +\w+ = ("[\w.]+"), \w+;$/gm)];
if (reasons.length === 0) throw new Error("found no reasons in proto/src/error.rs");
writeFileSync("src/gen/reason.ts", `export type Reason =${reasons.map((match) => `\n  | ${match[1]}`).join("")};\n`);
