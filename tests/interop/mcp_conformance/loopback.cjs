// Loaded before the suite, whose mock servers would otherwise listen on every interface.
const { Server } = require("node:net");

const { listen } = Server.prototype;
Server.prototype.listen = function (where, ...rest) {
  const port = (typeof where === "object" ? where?.port : Number(where)) || 0;
  return listen.call(this, { port, host: "127.0.0.1" }, [where, ...rest].find((one) => typeof one === "function"));
};
