/** Puts numbers into words and everyday units. */

/** Join an amount to its unit with a space at which no line breaks. @param {number} value @param {string} unit */
function withUnit(value, unit) {
  return `${value.toLocaleString("en-US", { maximumSignificantDigits: value >= 100 ? 3 : 2 })}\u00a0${unit}`;
}

/** Return, for example, "1 photo" or "1,200 photos". @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} bytes */
export function size(bytes) {
  if (bytes >= 999.5e6) return withUnit(bytes / 1e9, "GB");
  if (bytes >= 999.5e3) return withUnit(bytes / 1e6, "MB");
  return withUnit(Math.max(1, bytes / 1e3), "kB");
}

/** Use watt-hours, as a phone's battery does. @param {number} joules */
export function energy(joules) {
  const wattHours = joules / 3600;
  return wattHours >= 0.9995 ? withUnit(wattHours, "Wh") : withUnit(wattHours * 1e3, "mWh");
}

/** @param {number} grams */
export function mass(grams) {
  return grams >= 0.9995 ? withUnit(grams, "g") : withUnit(grams * 1e3, "mg");
}

/** Never claim certainty that is only rounding. @param {number} probability */
export function confidence(probability) {
  return probability >= 0.995 ? "over 99% sure" : `${Math.round(probability * 100)}% sure`;
}
