// Drives @ag-ui/client. Each line of input is one run of a thread, and gets one line of output.
// `on` maps an event's type to "abort", or to a file to create when such an event comes.
const { writeFileSync } = require("node:fs");
const { createInterface } = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");

async function run({ url, threadId, messages, resume, token, on }) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const agent = new HttpAgent({ url, threadId, headers, initialMessages: messages });
  const events = [];
  let error = null;
  function onEvent({ event }) {
    events.push(event);
    if (on[event.type] === "abort") agent.abortRun();
    else if (on[event.type]) writeFileSync(on[event.type], "");
  }
  try {
    await agent.runAgent(resume ? { resume } : {}, { onEvent });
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
