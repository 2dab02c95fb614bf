// A whole agent host. In a package that has "type": "module" and @types/node, compile it with tsc, then:
//   node host.js "Run the tests in the background and tell me how they went"
// Set OPENAI_BASE_URL, OPENAI_MODEL and, if the provider wants one, OPENAI_API_KEY.

import { randomUUID } from "node:crypto";

import { Client, durationFromMs, localEnv, v1 } from "sidework";

interface Reply {
  content: string | null;
  tool_calls?: { id: string; function: { name: string; arguments: string } }[];
}

const { OPENAI_BASE_URL: baseUrl = "", OPENAI_MODEL: model, OPENAI_API_KEY: key = "" } = process.env;
const interrupt = new AbortController();
const { signal } = interrupt;
process.once("SIGINT", () => {
  interrupt.abort();
});

const client = await Client.connect({ sessionId: `example-${randomUUID()}` });
// The idle timeout cleans up if this process is killed.
await client.openSession({ env: localEnv(), idleTimeout: durationFromMs(3_600_000) });
const messages: object[] = [];
const tools = (await client.listTools()).map(({ name, description, inputSchema }) => ({
  type: "function",
  function: { name, description, parameters: inputSchema },
}));

async function askModel(): Promise<Reply> {
  const response = await fetch(`${baseUrl.replace(/\/$/, "")}/chat/completions`, {
    method: "POST",
    headers: { "content-type": "application/json", authorization: `Bearer ${key}` },
    body: JSON.stringify({ model, messages, tools }),
    signal,
  });
  if (!response.ok) throw new Error(`the model refused: ${await response.text()}`);
  return ((await response.json()) as { choices: [{ message: Reply }] }).choices[0].message;
}

async function turn(text: string): Promise<void> {
  messages.push({ role: "user", content: text });
  for (;;) {
    const reply = await askModel();
    messages.push(reply);
    if (!reply.tool_calls?.length) {
      console.log(reply.content);
      return;
    }
    for (const call of reply.tool_calls) {
      const result = await client.callTool(call.function.name, call.function.arguments, { signal });
      messages.push({ role: "tool", tool_call_id: call.id, content: result.text });
    }
  }
}

try {
  await turn(process.argv.slice(2).join(" "));
  // Sleep until a task ends, wake the model with it, and leave once nothing is running.
  while ((await client.wait({ peek: true }, { signal })).outcome !== v1.WaitOutcome.NO_TASKS) {
    await client.drainNotifications((notification) => turn(notification.text), { signal });
  }
} finally {
  await client.closeSession();
  client.close();
}
