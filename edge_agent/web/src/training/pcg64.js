/**
 * The PCG64 generator of O'Neill (2014), seeded as NumPy's `default_rng` seeds it.
 *
 * Its state has 128 bits. BigInt would be too slow for the millions of values that dropout takes in a step, so the
 * state is kept as four 32-bit words, the lowest first.
 */

const MULTIPLIER = 0x2360ed051fc65da44385df649fccf645n;
const [M0, M1, M2, M3] = wordsOf(MULTIPLIER);
const WORD = 2 ** 32;

/** Return the lowest 128 bits as four words. @param {bigint} value */
function wordsOf(value) {
  return Uint32Array.from([0n, 32n, 64n, 96n], (shift) => Number(BigInt.asUintN(32, value >> shift)));
}

/** @param {ArrayLike<number>} words */
function numberOf(words) {
  return Array.from(words).reduceRight((value, word) => (value << 32n) | BigInt(word), 0n);
}

/** Return a function that scrambles a word, with another constant at each call. @param {number} constant @param {number} factor */
function scrambler(constant, factor) {
  return (/** @type {number} */ word) => {
    const mixed = word ^ constant;
    constant = Math.imul(constant, factor);
    const product = Math.imul(mixed, constant);
    return (product ^ (product >>> 16)) >>> 0;
  };
}

/** Spread at most four words of seed over eight, by O'Neill's seed sequence. @param {number[]} seedWords */
function expand(seedWords) {
  const scramble = scrambler(0x43b0d7e5, 0x931e8875);
  const pool = [0, 1, 2, 3].map((at) => scramble(seedWords[at] ?? 0));
  for (const from of pool.keys()) {
    for (const to of pool.keys()) {
      if (from === to) continue;
      const mixed = Math.imul(0xca01f9dd, pool[to]) - Math.imul(0x4973f715, scramble(pool[from]));
      pool[to] = mixed ^ (mixed >>> 16);
    }
  }
  return [...pool, ...pool].map(scrambler(0x8b51f9dd, 0x58f38ded));
}

export class Pcg64 {
  /** The halves of the latest output. */
  low = 0;
  high = 0;

  /** @param {Uint32Array} state @param {Uint32Array} increment */
  constructor(state, increment) {
    this.state = state;
    this.increment = increment;
  }

  /** @param {number[]} seeds One or two integers from 0 to 2^53. */
  static seeded(seeds) {
    const words = expand(seeds.flatMap((seed) => (seed < WORD ? [seed] : [seed % WORD, Math.floor(seed / WORD)])));
    const start = numberOf([words[2], words[3], words[0], words[1]]);
    const increment = (numberOf([words[6], words[7], words[4], words[5]]) << 1n) | 1n;
    return new Pcg64(wordsOf((increment + start) * MULTIPLIER + increment), wordsOf(increment));
  }

  /** Return a generator that is `count` outputs ahead of this one, in logarithmic time. @param {number} count */
  ahead(count) {
    let state = numberOf(this.state);
    let factor = MULTIPLIER;
    let term = numberOf(this.increment);
    for (let left = count; left > 0; left = Math.floor(left / 2)) {
      if (left % 2) state = BigInt.asUintN(128, state * factor + term);
      term = BigInt.asUintN(128, term * factor + term);
      factor = BigInt.asUintN(128, factor * factor);
    }
    return new Pcg64(wordsOf(state), this.increment);
  }

  /** Put the next 64 bits into `low` and `high`. */
  next() {
    const { state, increment } = this;
    const s0 = state[0];
    const s1 = state[1];
    const s2 = state[2];
    // Long multiplication. `imul` gives a column's word exactly, and its sum in floating point is close enough to give
    // the carry.
    const w0 = (Math.imul(s0, M0) + increment[0]) >>> 0;
    const carry0 = Math.round((s0 * M0 + increment[0] - w0) / WORD);
    const w1 = (Math.imul(s0, M1) + Math.imul(s1, M0) + increment[1] + carry0) >>> 0;
    const carry1 = Math.round((s0 * M1 + s1 * M0 + increment[1] + carry0 - w1) / WORD);
    const w2 = (Math.imul(s0, M2) + Math.imul(s1, M1) + Math.imul(s2, M0) + increment[2] + carry1) >>> 0;
    const carry2 = Math.round((s0 * M2 + s1 * M1 + s2 * M0 + increment[2] + carry1 - w2) / WORD);
    const products = Math.imul(s0, M3) + Math.imul(s1, M2) + Math.imul(s2, M1) + Math.imul(state[3], M0);
    const w3 = (products + increment[3] + carry2) >>> 0;
    state[0] = w0;
    state[1] = w1;
    state[2] = w2;
    state[3] = w3;

    // The output is the two halves, XORed, and rotated right by the state's top six bits.
    const isSwapped = w3 >= 2 ** 31;
    const low = isSwapped ? w1 ^ w3 : w0 ^ w2;
    const high = isSwapped ? w0 ^ w2 : w1 ^ w3;
    const turn = (w3 >>> 26) & 31;
    this.low = (low >>> turn) | ((high << 1) << (31 - turn));
    this.high = (high >>> turn) | ((low << 1) << (31 - turn));
  }
}
