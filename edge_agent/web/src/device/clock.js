/** The page's monotonic clock. */

export function now_s() {
  return performance.now() / 1000;
}
