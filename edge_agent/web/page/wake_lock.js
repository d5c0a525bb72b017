/** Keeps the screen on while that is wanted, as a phone stops the page when its screen goes off. */

export class WakeLock {
  /** @type {WakeLockSentinel | null} */
  #sentinel = null;
  #isWanted = false;
  #isAsking = false;
  #onChange;

  /** Whether the browser lacks wake locks or refused the last request, as it may to save the battery. */
  isRefused = false;

  /** @param {() => void} onChange Called when `isHeld` or `isRefused` may have changed. */
  constructor(onChange) {
    this.#onChange = onChange;
    // The browser releases the lock of a hidden page. Safari grants one only just after a tap.
    for (const event of ["visibilitychange", "click"]) document.addEventListener(event, () => this.#update());
  }

  get isHeld() {
    return this.#sentinel !== null && !this.#sentinel.released;
  }

  /** @param {boolean} isWanted */
  want(isWanted) {
    if (isWanted === this.#isWanted) return;
    this.#isWanted = isWanted;
    this.#update();
  }

  async #update() {
    if (this.#isAsking) return;
    if (this.#isWanted && !this.isHeld && !document.hidden) await this.#ask();
    if (!this.#isWanted && this.isHeld) await this.#sentinel?.release();
  }

  async #ask() {
    this.#isAsking = true;
    try {
      this.#sentinel = await navigator.wakeLock.request("screen");
      this.#sentinel.addEventListener("release", this.#onChange);
    } catch {
      this.#sentinel = null;
    }
    this.isRefused = this.#sentinel === null;
    this.#isAsking = false;
    queueMicrotask(this.#onChange);
  }
}
