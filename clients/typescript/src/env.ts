// Which variables a command does not inherit. The rule is the server's, in proto/src/env.rs.

import { readFileSync } from "node:fs";

const SECRET_PART = /SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|ACCESSKEY|PRIVATEKEY/;
const SECRET_WORD = /^(KEY|KEYS|PASS|PWD|PAT|AUTH|DSN|JWT|COOKIE)$|TOKEN$/;
// git fails outright if GIT_CONFIG_COUNT arrives without its GIT_CONFIG_KEY_n.
const HARMLESS = /^(PWD|SSH_AUTH_SOCK)$|^GIT_CONFIG_KEY_/;

/** This process's environment without sidework's own variables and those that look secret. */
export function localEnv(): Record<string, string> {
  const variables = Object.entries(process.env).map(([name, value = ""]) => [name, value] as const);
  return Object.fromEntries(variables.filter(([name, value]) => !isWithheld(name.toUpperCase(), value)));
}

/** `process.umask()` reads it only by setting it, which races with other threads. */
export function localUmask(): number | undefined {
  const mask = /^Umask:\s*([0-7]+)/m.exec(readFileSync("/proc/self/status", "utf8"))?.[1];
  return mask === undefined ? undefined : parseInt(mask, 8);
}

function isWithheld(name: string, value: string): boolean {
  const secret = SECRET_PART.test(name) || name.split(/[_.-]/).some((word) => SECRET_WORD.test(word));
  return (
    name.startsWith("SIDEWORK_") || (secret && !HARMLESS.test(name)) || (hasPassword(value) && !name.endsWith("_PROXY"))
  );
}

/** `scheme://user:password@host`. */
function hasPassword(value: string): boolean {
  const authority = /:\/\/([^/]*)/.exec(value)?.[1] ?? "";
  return authority.slice(0, authority.lastIndexOf("@") + 1).includes(":");
}
