// The methods of host.py through the TypeScript package. A line of input is `[method, ...arguments]`, and the
// line of output that follows is its result.

import { createInterface } from "node:readline";
import { crc32 } from "node:zlib";

import type { JsonObject } from "@bufbuild/protobuf";
import { Client, type StartRequest, v1 } from "sidework";

const client = await Client.connect({ sessionId: process.argv[2], program: null });
await client.openSession();

async function begin(spec: Exclude<StartRequest, string>["spec"]) {
  return (await client.start({ spec, runInBackground: true })).task?.taskId ?? "";
}

async function wait(taskId = "") {
  return (await client.wait({ taskIds: [taskId] })).ended[0]?.output?.text;
}

const methods: Record<string, (...values: never[]) => Promise<unknown>> = {
  run: async (command: string) => (await client.start(command)).output?.text,
  start: (command: string) => begin({ case: "process", value: { command } }),
  async follow(taskId: string) {
    let crc = 0;
    for await (const { data } of client.follow(taskId)) if (data.length > 0) crc = crc32(data, crc);
    return crc;
  },
  async converse(command: string, lines: string[]) {
    const taskId = await begin({ case: "process", value: { command, terminal: {} } });
    for (const line of lines) await client.call(v1.TaskService.method.writeInput, { taskId, data: Buffer.from(line) });
    return wait(taskId);
  },
  wait,
  waitFor: async (taskId: string, pattern: string) => (await client.wait({ taskIds: [taskId], pattern })).matchedLine,
  stop: async (taskId: string) => void (await client.stop(taskId)),
  async newest(limit: number) {
    const { tasks } = await client.call(v1.TaskService.method.listTasks, { activeOnly: false, limit });
    return tasks.map(({ taskId }) => taskId).join(" ");
  },
  async notifications() {
    let texts = "";
    await client.drainNotifications(({ text }) => (texts += text));
    return texts;
  },
  ask: (question: string, labels: string[]) =>
    begin({ case: "question", value: { items: [{ question, options: labels.map((label) => ({ label })) }] } }),
  async answer(taskId: string, label: string) {
    await client.call(v1.QuestionService.method.answerQuestion, { taskId, answers: [{ labels: [label] }] });
  },
  async report(pieces: string[]) {
    const { task, epoch } = await client.start({ spec: { case: "external", value: { kind: "job" } } });
    const [claim, worker] = [{ taskId: task?.taskId, epoch }, v1.WorkerService.method];
    for (const piece of pieces) await client.call(worker.appendOutput, { ...claim, data: Buffer.from(piece) });
    await client.call(worker.settleTask, { ...claim, outcome: v1.WorkOutcome.SUCCEEDED });
    return claim.taskId;
  },
  async agent(prompt: string) {
    const { task, output } = await client.start({ spec: { case: "agent", value: { prompt } } });
    return [task?.details.case === "agent" && task.details.value.agentId, output?.text];
  },
  message: async (agentId: string, message: string) =>
    wait((await client.call(v1.AgentService.method.sendMessage, { agentId, message })).task?.taskId),
  workflow: async (scriptPath: string) => wait(await begin({ case: "workflow", value: { scriptPath } })),
  tool: async (name: string, input: JsonObject) => (await client.callTool(name, input)).text,
};

for await (const line of createInterface(process.stdin)) {
  const [name, ...values] = JSON.parse(line) as [string, ...never[]];
  console.log(JSON.stringify((await methods[name](...values)) ?? null));
}
client.close();
