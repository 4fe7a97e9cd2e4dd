// A gate: it denies every call whose arguments contain a forbidden string.
// The host speaks JSON-RPC on stdin and stdout, one message a line: see docs/protocol.md.
// So stdout is taken. Log with console.error, never console.log.
const readline = require("node:readline");

let forbidden = ["rm -rf"];
const denials = new Map(); // One process serves many runs, so keep a count for each.

const send = (message) => process.stdout.write(JSON.stringify({ jsonrpc: "2.0", ...message }) + "\n");

// Look at every key and value, however deep. Searching the JSON text would miss what JSON escapes.
function contains(value, text) {
  if (value === null || typeof value !== "object") return String(value).includes(text);
  if (Array.isArray(value)) return value.some((item) => contains(item, text));
  return Object.entries(value).some(([key, item]) => key.includes(text) || contains(item, text));
}

// One function for each method. It gets the params, and returns the result.
const methods = {
  initialize({ options }) {
    forbidden = options.forbidden ?? forbidden;
    if (!Array.isArray(forbidden) || !forbidden.every((text) => text && typeof text === "string")) {
      throw new Error("options.forbidden must be a list of non-empty strings");
    }
    return { protocol: 1 };
  },

  "tools/list": () => ({
    tools: [{ name: "denials", description: "How many calls the guard has denied in this run.", inputSchema: { type: "object" } }],
  }),

  // `state` is null in a new run. If our last process was killed, it is what that one handed over.
  begin_run({ run, state }) {
    denials.set(run, state?.denials ?? 0);
    return { wants: { before_tool: {} } }; // The empty filter: ask us about every call.
  },

  before_tool({ run, arguments: args }) {
    const found = forbidden.find((text) => contains(args, text));
    if (!found) return {}; // No objection.
    denials.set(run, denials.get(run) + 1);
    // Hand the count over before replying, so that a kill can't lose it.
    send({ method: "state", params: { run, state: { denials: denials.get(run) } } });
    return { deny: `the arguments contain ${JSON.stringify(found)}` };
  },

  // There is only one tool, so no need to look at `name`.
  "tools/call": ({ run }) => ({ content: [{ type: "text", text: String(denials.get(run)) }] }),

  end_run: ({ run }) => void denials.delete(run),
};

// When stdin ends, Node has nothing left to wait for, and exits.
readline.createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  const reply = (body) => id !== undefined && send({ id, ...body }); // A notification gets no reply.
  if (!Object.hasOwn(methods, method)) return reply({ error: { code: -32601, message: `unknown method ${method}` } });
  try {
    reply({ result: methods[method](params) });
  } catch (error) {
    reply({ error: { code: -32603, message: error.message } });
  }
});
