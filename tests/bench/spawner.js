// A host that spawns its commands itself, and stores nothing. Prints the milliseconds that each round took.
const { spawn } = require("node:child_process");
const { once } = require("node:events");

function start(program, ...words) {
  const child = spawn(program, words, { stdio: ["ignore", "pipe", "pipe"], detached: true });
  const output = [];
  for (const stream of [child.stdout, child.stderr]) stream.on("data", (chunk) => output.push(chunk));
  return child;
}

async function timed(work) {
  const began = performance.now();
  await work();
  console.log(performance.now() - began);
}

async function lane(tasks) {
  for (let task = 0; task < tasks; task++) {
    const [code] = await once(start("sh", "-c", "true"), "close");
    if (code !== 0) throw new Error(`exit code ${code}`);
  }
}

const measures = {
  latency: () => timed(() => lane(1)),
  throughput: () => timed(() => Promise.all(Array.from({ length: 16 }, () => lane(50)))),
  async stop() {
    const child = start("sleep", "600");
    await new Promise((resolve) => setTimeout(resolve, 5));
    await timed(() => (process.kill(-child.pid), once(child, "close")));
  },
};

(async () => {
  const [measure, rounds] = process.argv.slice(1);
  for (let round = 0; round < Number(rounds); round++) await measures[measure]();
})();
