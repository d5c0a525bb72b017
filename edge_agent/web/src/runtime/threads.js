/** The number of threads that train. The page needs it too, to tell the coordinator. */

const MAX_DEFAULT_THREADS = 4;

/**
 * Return how many threads to use. The default is half of the cores, up to 4: the other half of a phone's are usually
 * slow ones, for which each operator would wait. Threads need shared memory, and a script of the page's own origin.
 * @param {number | undefined} asked @param {string} runtimeUrl
 */
export function threadCount(asked, runtimeUrl) {
  if (!globalThis.crossOriginIsolated || new URL(runtimeUrl).origin !== location.origin) return 1;
  const cores = navigator.hardwareConcurrency || 1;
  return Math.max(Math.min(Math.floor(asked || Math.min(cores / 2, MAX_DEFAULT_THREADS)), cores), 1);
}
