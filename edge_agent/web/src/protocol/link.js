/**
 * A device's connection to the broker, over a WebSocket. It reconnects until it is closed or its password is refused.
 *
 * Each attempt has a new MQTT.js client, and messages are dropped while there is none. The protocol repeats whatever
 * matters, so a queue would only deliver stale messages after an outage.
 *
 * @import { MqttClient } from "mqtt"
 * @import { DownMessage, UpMessage } from "./types.js"
 * @typedef {{name: string, fleet: string, broker: string, user: string, password: string, dataset?: string,
 *   tags?: string[]}} Identity
 */

import mqtt from "mqtt";
import { decode, encode } from "./envelope.js";
import { SchemaError } from "./schema.js";

const FIRST_RETRY_S = 1;
const MAX_RETRY_S = 30;
const STABLE_S = 10; // a connection that lasted this long resets the wait between attempts
const FAREWELL_S = 2; // the longest wait for the broker to take the last messages
const REFUSED_LOGIN = [4, 5]; // CONNACK's return codes for a wrong password and for a lack of rights

export class Link {
  isOnline = false;
  /** Whether an attempt has failed or a connection was lost, since the link was last online. */
  hasFailed = false;
  /** Added to the wait before each attempt to reconnect. */
  holdBack_s = 0;

  #identity;
  #listener;
  /** @type {MqttClient | null} */
  #client = null;
  /** Settles each message that is on its way. @type {Set<() => void>} */
  #sending = new Set();
  #retry_s = FIRST_RETRY_S;
  #onlineSince_ms = 0;
  #isClosed = false;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;

  /**
   * @param {Identity} identity
   * @param {{onChange(): void, onMessage(message: DownMessage): void, onRefused(): void}} listener
   */
  constructor(identity, listener) {
    this.#identity = identity;
    this.#listener = listener;
  }

  /** Connect now, without waiting for the next attempt. Do nothing if there is a connection, or one is being made. */
  connect() {
    if (this.#client || this.#isClosed) return;
    clearTimeout(this.#timer);
    const { name, fleet, broker, user, password } = this.#identity;
    const client = mqtt.connect(broker, {
      clientId: `${fleet}.${name}`,
      username: user,
      password,
      will: { topic: this.#topic("up", name, "bye"), payload: "{}", qos: 1, retain: false },
      protocolVersion: 4,
      keepalive: 60,
      connectTimeout: 15_000,
      reconnectPeriod: 0,
      createWebsocket: (_, protocols) => new WebSocket(broker, protocols), // MQTT.js would rebuild the URL
      timerVariant: "native", // the default runs a worker from a blob: URL, which a strict CSP forbids
      browserBufferTimeout: 10, // the default pauses for a second whenever the socket's buffer is full
      writeCache: false, // the default allocates 65,536 buffers
    });
    this.#client = client;
    client.on("connect", () => this.#subscribe(client));
    client.on("message", (topic, payload) => this.#receive(client, topic, payload));
    client.on("close", () => this.#lose(client));
    client.on("error", (error) => {
      const isRefused = "code" in error && REFUSED_LOGIN.includes(Number(error.code));
      if (isRefused && client === this.#client) {
        this.#isClosed = true;
        this.#listener.onRefused();
      }
      this.#lose(client);
    });
  }

  /** Give the connection up, and make another soon. A socket may not notice for minutes that its network has gone. */
  reset() {
    if (this.#client) this.#lose(this.#client);
  }

  /**
   * Publish a message. The promise gives true once it is on its way, which paces an upload, or false if it is dropped.
   *
   * @param {UpMessage} message @returns {Promise<boolean>}
   */
  send(message) {
    const client = this.#client;
    if (!client || !this.isOnline) return Promise.resolve(false);
    const qos = message.kind === "want" || message.kind === "chunk" ? 0 : 1;
    const payload = /** @type {Parameters<MqttClient["publish"]>[1]} */ (encode(message));
    return new Promise((resolve) => {
      const settle = () => {
        this.#sending.delete(settle);
        resolve(client === this.#client);
      };
      this.#sending.add(settle);
      client.publish(this.#topic("up", this.#identity.name, message.kind), payload, { qos }, settle);
    });
  }

  /** Disconnect for good, once the broker has the messages that were sent, or after a short wait. */
  async close() {
    this.#isClosed = true;
    clearTimeout(this.#timer);
    const client = this.#client;
    if (!client) return;
    if (this.isOnline) {
      await new Promise((resolve) => {
        this.#timer = setTimeout(resolve, FAREWELL_S * 1000);
        client.end(false, resolve);
      });
      clearTimeout(this.#timer);
    }
    this.#lose(client);
  }

  /** @param {MqttClient} client */
  #subscribe(client) {
    const topics = [this.#topic("down", this.#identity.name, "+"), this.#topic("down", "_all", "+")];
    client.subscribe(topics, { qos: 1 }, (error) => {
      if (error) return this.#lose(client);
      if (client !== this.#client) return;
      this.isOnline = true;
      this.hasFailed = false;
      this.#onlineSince_ms = performance.now();
      this.#listener.onChange();
    });
  }

  /**
   * Pass a message on, unless it is invalid.
   *
   * @param {MqttClient} client @param {string} topic @param {Uint8Array} payload
   */
  #receive(client, topic, payload) {
    if (client !== this.#client || this.#isClosed) return;
    let message;
    try {
      message = decode(topic.slice(topic.lastIndexOf("/") + 1), payload);
    } catch (error) {
      if (error instanceof SchemaError) return;
      throw error;
    }
    this.#listener.onMessage(message);
  }

  /**
   * Drop a client, and plan the next attempt. Jitter keeps a fleet from coming back at once.
   *
   * @param {MqttClient} client
   */
  #lose(client) {
    if (client !== this.#client) return;
    if (this.isOnline && performance.now() - this.#onlineSince_ms > STABLE_S * 1000) this.#retry_s = FIRST_RETRY_S;
    this.#client = null;
    this.isOnline = false;
    this.hasFailed = true;
    client.end(true);
    client.stream.destroy(); // `end` does nothing to a client that is already waiting to end politely
    for (const settle of this.#sending) settle();
    if (this.#isClosed) return;
    const wait_s = (this.#retry_s * (1 + Math.random())) / 2 + this.holdBack_s;
    this.#timer = setTimeout(() => this.connect(), wait_s * 1000);
    this.#retry_s = Math.min(2 * this.#retry_s, MAX_RETRY_S);
    this.#listener.onChange();
  }

  /** @param {"up" | "down"} direction @param {string} device @param {string} kind */
  #topic(direction, device, kind) {
    return `fedwatt/1/${this.#identity.fleet}/${direction}/${device}/${kind}`;
  }
}
