// Shows a view in a sandboxed frame, and passes messages between it and the client. The frame has no
// origin, so the view can reach neither this page nor any other. apps.py calls this function.
(relayTool, key, ownResources, page) => {
  const withKey = {
    "tools/call": (params) => {
      const inner = { key, name: params?.name, arguments: params?.arguments };
      return { _meta: params?._meta, name: relayTool, arguments: inner };
    },
    "resources/read": (params) => ({ uri: ownResources + encodeURIComponent(params?.uri) }),
  };
  const forClientItself = /^(ping$|notifications\/|ui\/(?!notifications\/sandbox-))/;

  // Only known members go on, as JSON, so that the client reads the same message as was checked.
  const fromView = (data) => {
    const { id, method, params, result, error } = JSON.parse(JSON.stringify(data));
    const toClient = (members) => {
      const message = JSON.stringify({ jsonrpc: "2.0", id, ...members });
      window.parent.postMessage(JSON.parse(message), "*");
    };
    if (typeof method !== "string") toClient({ result, error });
    else if (Object.hasOwn(withKey, method)) toClient({ method, params: withKey[method](params) });
    else if (forClientItself.test(method)) toClient({ method, params });
    else if (id !== undefined) {
      const refusal = { code: -32601, message: `plugsup does not pass on ${method} from a view` };
      frame.contentWindow.postMessage({ jsonrpc: "2.0", id, error: refusal }, "*");
    }
  };

  // Runs first in the view. Without an origin, the browser's own storage throws.
  const addStorage = () => {
    for (const name of ["localStorage", "sessionStorage"]) {
      const items = new Map();
      const value = {
        getItem: (item) => items.get(String(item)) ?? null,
        setItem: (item, text) => void items.set(String(item), String(text)),
        removeItem: (item) => void items.delete(String(item)),
        clear: () => items.clear(),
        key: (index) => [...items.keys()][index] ?? null,
        get length() { return items.size; },
      };
      Object.defineProperty(window, name, { value, configurable: true });
    }
  };

  const frame = document.createElement("iframe");
  frame.sandbox = "allow-scripts allow-forms allow-modals allow-popups allow-downloads allow-pointer-lock";
  frame.allow = "clipboard-write *; fullscreen *; autoplay *";
  frame.srcdoc = `\x3cscript>(${addStorage})()\x3c/script>${page}`;
  window.addEventListener("message", ({ source, data }) => {
    if (source === frame.contentWindow) fromView(data);
    else if (source === window.parent) frame.contentWindow.postMessage(data, "*");
  });
  document.body.append(frame);
}
