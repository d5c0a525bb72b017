/** Lets long computations give way to the event loop. */

/** @type {MessageChannel | undefined} */
let channel;
/** @type {(() => void)[]} */
const waiting = [];

/** Resolve after the event loop has had a turn. A timer would do, but browsers delay those, above all when hidden. */
export function letEventsRun() {
  channel ??= new MessageChannel();
  channel.port1.onmessage = () => waiting.shift()?.();
  channel.port2.postMessage(null);
  return new Promise((resolve) => waiting.push(() => resolve(null)));
}
