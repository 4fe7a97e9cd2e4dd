// Lists and calls tools with the TypeScript SDK, over HTTP and then through a command.
// node client.mjs NODE_MODULES URL COMMAND..., with the token in the variable TOKEN.
import { createRequire } from "node:module";

const [modules, url, command, ...args] = process.argv.slice(2);
const load = (name) => createRequire(`${modules}/`)(`@modelcontextprotocol/sdk/client/${name}.js`);
const requestInit = { headers: { Authorization: `Bearer ${process.env.TOKEN}` } };

for (const transport of [
  new (load("streamableHttp").StreamableHTTPClientTransport)(new URL(url), { requestInit }),
  new (load("stdio").StdioClientTransport)({ command, args, env: process.env }),
]) {
  const client = new (load("index").Client)({ name: "independent", version: "1" });
  await client.connect(transport);
  const { tools } = await client.listTools();
  const { content } = await client.callTool({ name: "p__run", arguments: { code: "text = 6 * 7" } });
  console.log(JSON.stringify([tools.map((tool) => tool.name), content[0].text]));
  await transport.terminateSession?.();
  await client.close();
}
