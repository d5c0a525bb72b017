/**
 * Seeded random numbers that equal those of NumPy's `default_rng`.
 *
 * The protocol allows any generator. With this one, a session draws the same batches and dropout masks in a browser as
 * in the Python agent and in a simulation. It is not for secrets.
 */

import { Pcg64 } from "./pcg64.js";

// The ziggurat of Marsaglia and Tsang (2000) covers the normal density with layers of equal area.
const LAYERS = 256;
const TAIL_START = 3.654152885361009;
const LAYER_AREA = 0.004928673233974655;
const POSITIONS = 2 ** 23; // across a layer
const ZIGGURAT = buildZiggurat();

/** @param {number} x */
function density(x) {
  return Math.exp(-0.5 * x * x);
}

/** For each layer, return the width of a position, the first position that may lie outside, and the lower edge. */
function buildZiggurat() {
  const widths = new Float64Array(LAYERS);
  widths[0] = LAYER_AREA / density(TAIL_START); // the base layer, which holds the tail
  widths[LAYERS - 1] = TAIL_START;
  for (let layer = LAYERS - 2; layer > 0; layer--) {
    const below = widths[layer + 1];
    widths[layer] = Math.sqrt(-2 * Math.log(LAYER_AREA / below + density(below)));
  }
  const innerWidths = [TAIL_START, 0, ...widths.subarray(1, -1)];
  return {
    steps: Float32Array.from(widths, (width) => width / POSITIONS),
    limits: Uint32Array.from(widths, (width, layer) => Math.round((innerWidths[layer] / width) * POSITIONS)),
    heights: Float32Array.from(widths, (width, layer) => (layer ? density(width) : 1)),
  };
}

export class Random {
  #hasSpare = false; // a 32-bit draw takes half of an output, and keeps the other half for the next
  #spare = 0;

  /** @param {number | [number, number]} seed A seed, or a seed and the number of a separate stream. */
  constructor(seed) {
    this.bits = Pcg64.seeded([seed].flat());
  }

  /** Return a number from 0 to below 1, with 53 random bits. */
  uniform() {
    this.bits.next();
    return ((this.bits.high >>> 0) * 2 ** 21 + (this.bits.low >>> 11)) / 2 ** 53;
  }

  /** Return a float32 from 0 to below 1. */
  uniform32() {
    return (this.#word() >>> 8) / 2 ** 24;
  }

  /** Return a float32 from the standard normal distribution. */
  normal32() {
    const { steps, limits, heights } = ZIGGURAT;
    for (;;) {
      const word = this.#word();
      const layer = word & 0xff;
      const position = word >>> 9;
      const x = Math.fround((word & 0x100 ? -position : position) * steps[layer]);
      if (position < limits[layer]) return x;
      if (layer === 0) return Math.fround(position & 0x100 ? -this.#tail() : this.#tail());
      if (heights[layer] + (heights[layer - 1] - heights[layer]) * this.uniform32() < density(x)) return x;
    }
  }

  /** Return the numbers from 0 to `count` - 1 in a random order. @param {number} count */
  permutation(count) {
    const order = new Int32Array(count).map((_, at) => at);
    for (let last = count - 1; last > 0; last--) {
      const mask = -1 >>> Math.clz32(last);
      let pick = this.#word() & mask;
      while (pick > last) pick = this.#word() & mask;
      [order[last], order[pick]] = [order[pick], order[last]];
    }
    return order;
  }

  #word() {
    this.#hasSpare = !this.#hasSpare;
    if (!this.#hasSpare) return this.#spare;
    this.bits.next();
    this.#spare = this.bits.high;
    return this.bits.low;
  }

  #tail() {
    for (;;) {
      const x = -Math.log1p(-this.uniform32()) / TAIL_START;
      if (-2 * Math.log1p(-this.uniform32()) > x * x) return TAIL_START + x;
    }
  }
}
