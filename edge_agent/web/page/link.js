/**
 * Moves a link's one-time code out of the address bar, where it could be seen, shared or bookmarked.
 * Until it is used, the code waits in this tab's session storage, which outlasts a reload.
 */

/** The page's address as a folder. One origin may serve several fleets, each under a path of its own. */
export const HOME = new URL(".", location.href);

const KEY = `fedwatt-link ${HOME.pathname}`;

/** Return the link that this tab was last opened with, or null if there is none or it was dropped. */
export function takeLink() {
  if (location.hash.length > 1) {
    sessionStorage.setItem(KEY, HOME.href + location.hash);
    history.replaceState(null, "", location.pathname + location.search);
  }
  return sessionStorage.getItem(KEY);
}

export function dropLink() {
  sessionStorage.removeItem(KEY);
}
