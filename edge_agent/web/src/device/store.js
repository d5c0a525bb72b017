/**
 * Values by string key, in an IndexedDB database.
 *
 * A write never throws. A value that the browser will not take stays in memory, where reads find it, and the store
 * `isFull` until `flush` has saved it or it is deleted. So full storage loses nothing while the page is open.
 * Writes reach the disk in the order in which they were made.
 */

const FORMAT = 1; // the database's version, which covers the layout of all that is stored in it
const VALUES = "values";

export class Store {
  /** Called when `isFull` changes. */
  onChange = () => {};

  #name;
  /** @type {Promise<IDBDatabase> | null} */
  #opening = null;
  #isClosed = false;
  /** The values that are not on disk yet. @type {Map<string, {value: unknown, hasFailed: boolean}>} */
  #unsaved = new Map();
  #isFull = false;

  /** @param {string} name */
  constructor(name) {
    this.#name = name;
  }

  /** Delete a database. Any `Store` that has it open is closed. @param {string} name @returns {Promise<void>} */
  static async erase(name) {
    await resultOf(indexedDB.deleteDatabase(name));
  }

  get isFull() {
    return this.#isFull;
  }

  /** Return a value, or undefined if there is none or it is lost. @param {string} key @returns {Promise<unknown>} */
  async get(key) {
    const unsaved = this.#unsaved.get(key);
    if (unsaved) return unsaved.value;
    try {
      return await this.#transact("readonly", (values) => values.get(key));
    } catch (error) {
      // Chromium keeps a large value in a file of its own, and says this for good once that file is gone.
      if (error instanceof DOMException && error.name === "NotReadableError") return undefined;
      throw error;
    }
  }

  /** Return the keys that start with `prefix`. @param {string} prefix */
  async keys(prefix) {
    const unsaved = [...this.#unsaved.keys()].filter((key) => key.startsWith(prefix));
    const saved = await this.#transact("readonly", (values) => values.getAllKeys(startingWith(prefix)));
    return [...new Set([...saved.map(String), ...unsaved])];
  }

  /**
   * Store a value, which must not be changed afterwards. Return whether it is on disk.
   *
   * @param {string} key @param {unknown} value
   * @param {IDBTransactionDurability} durability "strict" makes it survive a power cut too, and takes longer.
   */
  async put(key, value, durability = "relaxed") {
    const entry = { value, hasFailed: this.#unsaved.get(key)?.hasFailed ?? false };
    this.#unsaved.set(key, entry);
    try {
      await this.#transact("readwrite", (values) => values.put(value, key), durability);
      if (this.#unsaved.get(key) === entry) this.#unsaved.delete(key);
      return true;
    } catch {
      entry.hasFailed = true;
      return false;
    } finally {
      this.#updateIsFull();
    }
  }

  /**
   * Delete every value whose key starts with `prefix`. Return whether they are off the disk.
   *
   * @param {string} prefix
   */
  async delete(prefix) {
    for (const key of this.#unsaved.keys()) if (key.startsWith(prefix)) this.#unsaved.delete(key);
    try {
      await this.#transact("readwrite", (values) => values.delete(startingWith(prefix)));
      return true;
    } catch {
      return false;
    } finally {
      this.#updateIsFull();
    }
  }

  /** Try again to save what the browser would not take, up to the first value that it still will not. */
  async flush() {
    for (const key of [...this.#unsaved.keys()]) {
      const entry = this.#unsaved.get(key);
      if (entry?.hasFailed && !(await this.put(key, entry.value))) return;
    }
  }

  /** Wait for the writes that have begun, and take no more. */
  async close() {
    const drained = this.#opening && this.#transact("readwrite", (values) => values.count("")).catch(() => {});
    this.#isClosed = true;
    await drained;
    (await this.#opening?.catch(() => null))?.close();
  }

  #updateIsFull() {
    const isFull = [...this.#unsaved.values()].some((entry) => entry.hasFailed);
    if (isFull === this.#isFull || this.#isClosed) return;
    this.#isFull = isFull;
    this.onChange();
  }

  /**
   * Make one request in a transaction of its own, and return its result once that has committed.
   *
   * @template T
   * @param {IDBTransactionMode} mode @param {(values: IDBObjectStore) => IDBRequest<T>} ask
   * @param {IDBTransactionDurability} durability
   * @returns {Promise<T>}
   */
  async #transact(mode, ask, durability = "relaxed") {
    // A browser drops the connection when it clears the site's data, and Safari in the background, so try a new one.
    const transaction = await this.#begin(mode, durability).catch(() => this.#begin(mode, durability));
    const request = ask(transaction.objectStore(VALUES));
    // A write must not wait for this page, which may be unloading. Chromium would end a read of a large value too soon.
    if (mode === "readwrite") transaction.commit();
    return new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  }

  /** @param {IDBTransactionMode} mode @param {IDBTransactionDurability} durability */
  async #begin(mode, durability) {
    if (this.#isClosed) throw new Error("The agent's storage was closed or erased.");
    this.#opening ??= this.#open();
    const opening = this.#opening;
    try {
      return (await opening).transaction(VALUES, mode, { durability });
    } catch (error) {
      if (this.#opening === opening) this.#opening = null;
      throw error;
    }
  }

  async #open() {
    const request = indexedDB.open(this.#name, FORMAT);
    request.onupgradeneeded = () => request.result.createObjectStore(VALUES);
    const database = await resultOf(request);
    database.onversionchange = () => {
      this.#isClosed = true;
      database.close();
    };
    return database;
  }
}

/** @template T @param {IDBRequest<T>} request @returns {Promise<T>} */
function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** @param {string} prefix */
function startingWith(prefix) {
  return IDBKeyRange.bound(prefix, `${prefix}\uffff`);
}
