/** Turns the bytes of pictures into the model's input. */

import { zeros } from "../../arrays.js";
import { copyInto, range, roundToEven, rowOf } from "../numbers.js";

/** @import { Column, Images } from "../../manifest.js" */

/** Return how far apart neighbouring values are in one picture of the model's input. @param {Images} images */
export function stridesOf({ height, width, mean, channels_last }) {
  const depth = mean.length;
  if (channels_last) return { channel: 1, down: width * depth, across: depth };
  return { channel: height * width, down: width, across: 1 };
}

/**
 * Return a function that makes a batch of the input `column` from pictures of bytes, each in the order (height, width,
 * channels). A byte has only 256 values, so a table for each channel is both exact and quick.
 * @param {Images} images @param {Column} column
 */
export function normaliser(images, column) {
  const [depth, strides] = [images.mean.length, stridesOf(images)];
  const tables = images.mean.map((mean, channel) => {
    const values = range(0, 256).map((byte) => (byte / 255 - mean) / images.std[channel]);
    const table = zeros(column.dtype, [256]).data;
    copyInto(table, column.dtype.startsWith("float") ? values : values.map(roundToEven));
    return table;
  });
  return (/** @type {Uint8Array[]} */ pictures) => {
    const batch = zeros(column.dtype, [pictures.length, ...column.shape]);
    for (const [row, pixels] of pictures.entries()) {
      const input = rowOf(batch, row);
      for (const [channel, table] of tables.entries()) {
        let from = images.channels === "bgr" ? 2 - channel : channel;
        for (let to = channel * strides.channel; from < pixels.length; from += depth, to += strides.across) {
          input[to] = table[pixels[from]];
        }
      }
    }
    return batch;
  };
}
