/**
 * Parsers for the types in `docs/protocol.md`. Each takes a value from `JSON.parse`, and returns it typed or throws.
 *
 * @template T
 * @typedef {(value: unknown) => T} Parser
 */

const MAX_TEXT_CHARS = 300;
const UNPRINTABLE = /(?! )[\p{C}\p{Z}]/gu;

/** A message lacks a field, or has one of the wrong type or range. */
export class SchemaError extends Error {
  name = "SchemaError";
}

/** Make any string a valid `text`, by dropping unprintable characters and cutting it short. @param {string} value */
export function asText(value) {
  return [...value.replace(UNPRINTABLE, "")].slice(0, MAX_TEXT_CHARS).join("");
}

/**
 * Narrow a parser by a further condition. `meaning` completes the error "must be ...".
 *
 * @template T
 * @param {Parser<T>} parse @param {string} meaning @param {(value: T) => boolean} holds
 * @returns {Parser<T>}
 */
export function where(parse, meaning, holds) {
  return (value) => {
    const parsed = parse(value);
    if (!holds(parsed)) throw new SchemaError(`must be ${meaning}`);
    return parsed;
  };
}

/** @type {Parser<string>} */
export const string = (value) => {
  if (typeof value !== "string") throw new SchemaError("must be a string");
  return value;
};

/** @type {Parser<boolean>} */
export const boolean = (value) => {
  if (typeof value !== "boolean") throw new SchemaError("must be true or false");
  return value;
};

/** @type {Parser<number>} */
export const number = (value) => {
  if (typeof value !== "number" || !Number.isFinite(value)) throw new SchemaError("must be a finite number");
  return value;
};

/** @param {number} low @param {number} high */
export function between(low, high) {
  return where(number, `from ${low} to ${high}`, (value) => low <= value && value <= high);
}

/** @param {number} low @param {number} high */
export function wholeBetween(low, high) {
  return where(between(low, high), "a whole number", Number.isInteger);
}

/** @param {number} high */
export function positiveUpTo(high) {
  return where(between(0, high), "above 0", (value) => value > 0);
}

/** @param {RegExp} pattern @param {string} meaning */
export function matching(pattern, meaning) {
  return where(string, meaning, (value) => pattern.test(value));
}

export const count = wholeBetween(0, 2 ** 53);
export const amount = between(0, 1e9);
export const name = matching(/^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$/, "a name");
export const sha256 = matching(/^[0-9a-f]{64}$/, "64 lower-case hex digits");
export const text = where(string, `at most ${MAX_TEXT_CHARS} printable characters`, (value) => asText(value) === value);

/**
 * One of some words, in upper or lower case.
 *
 * @template {string} T
 * @param {T[]} choices
 * @returns {Parser<T>}
 */
export function oneOf(...choices) {
  return (value) => {
    const word = string(value).toLowerCase();
    const choice = choices.find((candidate) => candidate === word);
    if (choice === undefined) throw new SchemaError(`must be ${choices.join(" or ")}`);
    return choice;
  };
}

/**
 * A field that may be absent, and is then read as if it held `fallback`. It may not be null.
 *
 * @template T
 * @param {Parser<T>} parse @param {unknown} fallback
 * @returns {Parser<T>}
 */
export function orElse(parse, fallback) {
  return (value) => parse(value === undefined ? fallback : value);
}

/**
 * A field that may be null or absent.
 *
 * @template T
 * @param {Parser<T>} parse
 * @returns {Parser<T | null>}
 */
export function optional(parse) {
  return (value) => (value === undefined || value === null ? null : parse(value));
}

/**
 * @template T
 * @param {Parser<T>} parse
 * @returns {Parser<T[]>}
 */
export function listOf(parse, maxLength = Infinity) {
  return (value) => {
    if (!Array.isArray(value)) throw new SchemaError("must be a list");
    if (value.length > maxLength) throw new SchemaError(`must have at most ${maxLength} items`);
    return value.map((item) => parse(item));
  };
}

/**
 * An object with these fields. Any others are dropped, as a newer release may send them.
 *
 * @template {Record<string, Parser<unknown>>} Fields
 * @param {Fields} fields
 * @returns {Parser<{[Key in keyof Fields]: ReturnType<Fields[Key]>}>}
 */
export function object(fields) {
  return (value) => {
    if (typeof value !== "object" || value === null || Array.isArray(value)) throw new SchemaError("must be an object");
    const given = /** @type {Record<string, unknown>} */ (value);
    const entries = Object.entries(fields).map(([key, parse]) => {
      try {
        return [key, parse(given[key])];
      } catch (error) {
        throw error instanceof SchemaError ? new SchemaError(`${key}: ${error.message}`) : error;
      }
    });
    return Object.fromEntries(entries);
  };
}
