/** The engine that an agent's sessions and predictions share. */

import { Engine } from "../engine.js";

const KEEP_S = 60;

/** An engine that ends its worker, and so gives back its memory, once it has had no job for a minute. */
export class SharedEngine {
  /** Called when the worker is ended. */
  onRelease = () => {};

  #engine;
  #jobs = 0;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;

  /** @param {ConstructorParameters<typeof Engine>[0]} settings */
  constructor(settings) {
    this.#engine = new Engine(settings);
  }

  /** @param {Parameters<Engine["screen"]>} terms */
  screen(...terms) {
    this.#engine.screen(...terms);
  }

  /** @param {Parameters<Engine["run"]>} job */
  run(...job) {
    return this.#track(this.#engine.run(...job));
  }

  /** @param {Parameters<Engine["predict"]>} job */
  predict(...job) {
    return this.#track(this.#engine.predict(...job));
  }

  /** End the worker now, unless it has a job. */
  release() {
    if (this.#jobs > 0) return;
    clearTimeout(this.#timer);
    this.#engine.close();
    this.onRelease();
  }

  /** @template T @param {Promise<T>} job */
  async #track(job) {
    this.#jobs += 1;
    try {
      return await job;
    } finally {
      this.#jobs -= 1;
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.release(), KEEP_S * 1000);
    }
  }
}
