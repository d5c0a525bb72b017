/**
 * Resizes and crops a picture with the filters and the rounding of Pillow, which the Python agent uses.
 *
 * A canvas scales in a way that each browser chooses for itself, so a model would see other pixels on each phone.
 * Here a picture is filtered across and then down, with weights in fixed point, and is rounded to bytes after each pass.
 * It is read in strips, and only the pixels that the crop keeps are computed.
 */

import { range, roundToEven } from "../numbers.js";

/** @import { Images } from "../../manifest.js" */

/**
 * An upright, opaque picture. `read` gives some of its rows, with four bytes a pixel: red, green, blue and one unused.
 * @typedef {{width: number, height: number, read: (top: number, rows: number) => Promise<Uint8ClampedArray>}} Picture
 * @typedef {Pick<Images, "height" | "width" | "channels" | "resize" | "resample" | "margin_rounding">} Fit
 * @typedef {{first: number, weights: Int32Array}} Taps The run of old pixels that make one new pixel.
 */

const FRACTION_BITS = 22;
const HALF = 2 ** (FRACTION_BITS - 1);
const STRIP_PIXELS = 2 ** 19;

/** @param {number} x */
function sinc(x) {
  return x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1;
}

/** The cubic convolution of Keys, with a = -0.5. @param {number} x */
function cubic(x) {
  const distance = Math.abs(x);
  if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
  return distance < 2 ? ((-0.5 * distance + 2.5) * distance - 4) * distance + 2 : 0;
}

/** @type {Record<Exclude<Images["resample"], "nearest">, {radius: number, weigh: (x: number) => number}>} */
const FILTERS = {
  box: { radius: 0.5, weigh: (x) => (x > -0.5 && x <= 0.5 ? 1 : 0) },
  bilinear: { radius: 1, weigh: (x) => Math.max(1 - Math.abs(x), 0) },
  hamming: { radius: 1, weigh: (x) => (Math.abs(x) < 1 ? sinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x)) : 0) },
  bicubic: { radius: 2, weigh: cubic },
  lanczos: { radius: 3, weigh: (x) => (Math.abs(x) < 3 ? sinc(x) * sinc(x / 3) : 0) },
};

/** Return the taps of `count` pixels from `start` on, when an axis of `length` pixels is resized to `newLength`.
 * @param {Images["resample"]} resample @param {number} length @param {number} newLength @param {number} start
 * @param {number} count @returns {Taps[]} */
function tapsOf(resample, length, newLength, start, count) {
  const scale = length / newLength;
  if (resample === "nearest") {
    // Add up the steps as Pillow does, since the rounding decides on which side of a border a centre falls.
    let centre = scale / 2;
    for (let at = 0; at < start; at++) centre += scale;
    return range(0, count).map(() => {
      const first = Math.min(Math.floor(centre), length - 1);
      centre += scale;
      return { first, weights: Int32Array.of(2 * HALF) };
    });
  }
  const { radius, weigh } = FILTERS[resample];
  const stretch = Math.max(scale, 1); // when shrinking, the filter widens so that every old pixel counts
  return range(start, start + count).map((at) => {
    const centre = (at + 0.5) * scale;
    const first = Math.max(Math.floor(centre - radius * stretch + 0.5), 0);
    const end = Math.min(Math.floor(centre + radius * stretch + 0.5), length);
    const weights = range(first, end).map((place) => weigh((place - centre + 0.5) * (1 / stretch)));
    const sum = weights.reduce((total, weight) => total + weight, 0);
    return { first, weights: Int32Array.from(weights, (weight) => Math.round((weight / sum) * 2 * HALF)) };
  });
}

/** Return the width and height to which a picture is resized. They always cover the crop.
 * @param {Fit} fit @param {Picture} picture */
function resizedSize(fit, { width, height }) {
  const scaled = (/** @type {number} */ side) => Math.floor((fit.resize[0] * side) / Math.min(width, height));
  const [newHeight, newWidth] = fit.resize.length === 2 ? fit.resize : [scaled(height), scaled(width)];
  const growth = Math.max(fit.width / newWidth, fit.height / newHeight, 1);
  return [roundToEven(newWidth * growth), roundToEven(newHeight * growth)];
}

/** Replace each pixel's red by its brightness, with the weights of ITU-R 601. @param {Uint8ClampedArray} strip */
function toGrey(strip) {
  for (let at = 0; at < strip.length; at += 4) {
    strip[at] = (19595 * strip[at] + 38470 * strip[at + 1] + 7471 * strip[at + 2] + 2 ** 15) >> 16;
  }
}

/** Filter one row of a strip across, and keep `depth` channels of each pixel in `result`.
 * @param {Uint8ClampedArray} row @param {Taps[]} columns @param {number} depth @param {Uint8ClampedArray} result */
function filterAcross(row, columns, depth, result) {
  for (let x = 0; x < columns.length; x++) {
    const { first, weights } = columns[x];
    let red = HALF;
    let green = HALF;
    let blue = HALF;
    for (let tap = 0, at = 4 * first; tap < weights.length; tap++, at += 4) {
      const weight = weights[tap];
      red = (red + Math.imul(row[at], weight)) | 0;
      green = (green + Math.imul(row[at + 1], weight)) | 0;
      blue = (blue + Math.imul(row[at + 2], weight)) | 0;
    }
    result[depth * x] = red >> FRACTION_BITS;
    if (depth === 1) continue;
    result[3 * x + 1] = green >> FRACTION_BITS;
    result[3 * x + 2] = blue >> FRACTION_BITS;
  }
}

/** Write into `result` the weighted sum of the rows that start `lines`.
 * @param {Uint8ClampedArray} lines @param {Int32Array} weights @param {Uint8ClampedArray} result */
function filterDown(lines, weights, result) {
  const sums = new Int32Array(result.length).fill(HALF);
  for (let tap = 0; tap < weights.length; tap++) {
    const [weight, line] = [weights[tap], tap * sums.length];
    for (let at = 0; at < sums.length; at++) sums[at] += Math.imul(lines[line + at], weight);
  }
  for (let at = 0; at < sums.length; at++) result[at] = sums[at] >> FRACTION_BITS;
}

/** Resize a picture and crop its centre. Return its bytes in the order (height, width, channels), as grey or RGB.
 * @param {Picture} picture @param {Fit} fit */
export async function fitted(picture, fit) {
  const [width, height] = resizedSize(fit, picture);
  const toWhole = fit.margin_rounding === "down" ? Math.floor : roundToEven;
  const columns = tapsOf(fit.resample, picture.width, width, toWhole((width - fit.width) / 2), fit.width);
  const rows = tapsOf(fit.resample, picture.height, height, toWhole((height - fit.height) / 2), fit.height);
  const depth = fit.channels === "grey" ? 1 : 3;
  const [lineBytes, last] = [fit.width * depth, rows[rows.length - 1]];
  const [top, bottom] = [rows[0].first, last.first + last.weights.length];

  const lines = new Uint8ClampedArray((bottom - top) * lineBytes);
  const stripRows = Math.ceil(STRIP_PIXELS / picture.width);
  for (let start = top; start < bottom; start += stripRows) {
    const count = Math.min(stripRows, bottom - start);
    const strip = await picture.read(start, count);
    if (depth === 1) toGrey(strip);
    for (let y = 0; y < count; y++) {
      filterAcross(
        strip.subarray(4 * y * picture.width),
        columns,
        depth,
        lines.subarray((start + y - top) * lineBytes),
      );
    }
  }
  const result = new Uint8ClampedArray(fit.height * lineBytes);
  for (const [y, { first, weights }] of rows.entries()) {
    filterDown(lines.subarray((first - top) * lineBytes), weights, result.subarray(y * lineBytes, (y + 1) * lineBytes));
  }
  return new Uint8Array(result.buffer);
}
