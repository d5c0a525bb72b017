/** The generator MT19937 (Matsumoto and Nishimura, 1998), which gives the stream of NumPy's `RandomState(seed)`. */

const STATE_WORDS = 624;
const SHIFT = 397;
const TWIST = 0x9908b0df;
const UPPER_BIT = 0x80000000;

export class MersenneTwister {
  #state = new Uint32Array(STATE_WORDS);
  #at = 0;

  /** @param {number} seed A whole number, of which the lowest 32 bits count. */
  constructor(seed) {
    const state = this.#state;
    state[0] = seed;
    for (let at = 1; at < STATE_WORDS; at++)
      state[at] = Math.imul(1812433253, state[at - 1] ^ (state[at - 1] >>> 30)) + at;
  }

  /** Return a number from 0 up to 1 that has 53 random bits, as `random_sample` does. */
  uniform() {
    return ((this.#word() >>> 5) * 2 ** 26 + (this.#word() >>> 6)) / 2 ** 53;
  }

  /** Renew one word of the state, and return it tempered. */
  #word() {
    const [state, at] = [this.#state, this.#at];
    this.#at = (at + 1) % STATE_WORDS;
    const joined = (state[at] & UPPER_BIT) | (state[this.#at] & ~UPPER_BIT);
    state[at] = state[(at + SHIFT) % STATE_WORDS] ^ (joined >>> 1) ^ (joined & 1 ? TWIST : 0);
    let word = state[at];
    word ^= word >>> 11;
    word ^= (word << 7) & 0x9d2c5680;
    word ^= (word << 15) & 0xefc60000;
    return (word ^ (word >>> 18)) >>> 0;
  }
}
