/** The page's own IndexedDB database: the person's data and choices. The library keeps its state apart. */

import { HOME } from "./link.js";

/**
 * @typedef {object} Photo
 * @property {string} id Stands for its hash and its purpose.
 * @property {string} hash
 * @property {string} title That of its class.
 * @property {string} purpose Stands for the classes of the task that it was added for.
 * @property {number} addedMs
 * @property {Blob} photo
 * @property {Blob} thumbnail
 *
 * @typedef {{id: "file" | "sample", name: string, npz: Blob, rows: number, purpose: string}} DataFile
 *
 * @typedef {object} Choices
 * @property {"choices"} id
 * @property {string} operator
 * @property {import("../src/index.js").TaskSummary | null} agreed The task that the person last agreed to.
 * @property {boolean} isPaused
 * @property {("charging" | "unmetered")[]} require
 *
 * @typedef {{photos: Photo, files: DataFile, choices: Choices}} Tables
 */

/** @type {(keyof Tables)[]} */
const TABLES = ["photos", "files", "choices"];
const FORMAT = 1;

/** @template T @param {IDBRequest<T>} request @returns {Promise<T>} */
function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

export class Store {
  /** @type {IDBDatabase | null} */
  #database = null;

  /** @template {keyof Tables} T @param {T} table @returns {Promise<Tables[T][]>} */
  async all(table) {
    return resultOf((await this.#transaction(table, "readonly")).objectStore(table).getAll());
  }

  /** @template {keyof Tables} T @param {T} table @param {Tables[T][]} records */
  put(table, records) {
    return this.#change(table, (store) => records.map((record) => store.put(record)));
  }

  /** @param {keyof Tables} table @param {{id: string}[]} records */
  remove(table, records) {
    return this.#change(table, (store) => records.map(({ id }) => store.delete(id)));
  }

  async erase() {
    for (const table of TABLES) await this.#change(table, (store) => store.clear());
  }

  /**
   * Make a change whole or not at all. Full storage shows only when the transaction commits, so wait for that.
   * @param {keyof Tables} table
   * @param {(store: IDBObjectStore) => void} change
   */
  async #change(table, change) {
    const transaction = await this.#transaction(table, "readwrite");
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error ?? new Error("The browser could not store this."));
      change(transaction.objectStore(table));
    });
  }

  /** @param {keyof Tables} table @param {IDBTransactionMode} mode */
  async #transaction(table, mode) {
    try {
      if (this.#database) return this.#database.transaction(table, mode);
    } catch {
      // Safari closes the connection of a page that was in the background, so open another.
    }
    const request = indexedDB.open(`fedwatt-page ${HOME.pathname}`, FORMAT);
    request.onupgradeneeded = () => TABLES.map((name) => request.result.createObjectStore(name, { keyPath: "id" }));
    const database = await resultOf(request);
    database.onversionchange = () => database.close();
    this.#database = database;
    return database.transaction(table, mode);
  }
}
