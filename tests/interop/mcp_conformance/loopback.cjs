// Loaded before the suite, whose mock servers would otherwise listen on every interface.
const { Server } = require("node:net");

// `listen(port, host)` binds only after a look-up, but the suite reads the address at once. This is what it then calls.
Server.prototype.listen = function (port, ...rest) {
  for (const listener of rest.filter((one) => typeof one === "function")) this.once("listening", listener);
  this._listen2("127.0.0.1", Number(port), 4, 511);
  return this;
};
