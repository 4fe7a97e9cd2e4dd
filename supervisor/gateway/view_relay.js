// Runs first in each view. It puts the key of the view's server on the view's tool calls and reads,
// on their way to the client. apps.py says why, and calls this function.
(relayTool, key, ownResources) => {
  const withKey = (message) => {
    const params = message?.params;
    if (params && message.method === "tools/call") {
      const inner = { key, name: params.name, arguments: params.arguments };
      return { ...message, params: { ...params, name: relayTool, arguments: inner } };
    }
    if (params && message.method === "resources/read") {
      return { ...message, params: { ...params, uri: ownResources + encodeURIComponent(params.uri) } };
    }
    return message;
  };
  const client = window.parent;
  const post = client.postMessage.bind(client);
  const postMessage = (message, ...rest) => post(withKey(message), ...rest);
  if (client.window !== client) {
    client.postMessage = postMessage; // The client has put an object of its own there.
    return;
  }
  // Another origin's window can't be changed, so the view gets a stand-in, also as the messages' source.
  const standIn = { postMessage };
  const source = Object.getOwnPropertyDescriptor(MessageEvent.prototype, "source").get;
  window.parent = standIn;
  Object.defineProperty(MessageEvent.prototype, "source", {
    get() {
      const sender = source.call(this);
      return sender === client ? standIn : sender;
    },
  });
}
