// Drives @ag-ui/client. Each line of input is one run of a thread, and gets one line of output.
const { createInterface } = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");

async function run({ url, threadId, messages, resume, token }) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const agent = new HttpAgent({ url, threadId, headers, initialMessages: messages });
  const events = [];
  let error = null;
  try {
    await agent.runAgent(resume ? { resume } : {}, { onEvent: ({ event }) => void events.push(event) });
  } catch (thrown) {
    error = String(thrown.message);
  }
  return { events, error, messages: agent.messages, interrupts: agent.pendingInterrupts };
}

(async () => {
  for await (const line of createInterface({ input: process.stdin })) {
    process.stdout.write(JSON.stringify(await run(JSON.parse(line))) + "\n");
  }
})();
