/** Local training data. None of it, and no message about its values, leaves the device. */

export { augment, checkAugmentation, drawFlips, drawWindows, isOwnTarget } from "./augmentation.js";
export { DataError, DeclinedError, describeSkipped, PRIVATE_DETAIL, TooLittleDataError } from "./errors.js";
export { hasLabel, isIgnored } from "./labels.js";
export { DataLoader, loadInputs } from "./loader.js";
export { rowLengths } from "./padding.js";
export {
  CountedRows,
  checkData,
  checkSteps,
  DEFAULT_MIN_ROWS,
  hasRows,
  tooLittleWork,
} from "./row_floor.js";
export { holdOut, subset } from "./subset.js";
