// Swaps in the newest page. The server has escaped it, and a parsed document runs no script.
async function refresh() {
  try {
    if (!document.hidden) {
      const reply = await fetch(location.pathname, { cache: "no-store" });
      const main = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
      if (!reply.ok || !main) throw new Error(reply.statusText);
      if (!main.isEqualNode(document.querySelector("main"))) document.querySelector("main").replaceWith(main);
      document.getElementById("stale").hidden = true;
    }
  } catch {
    document.getElementById("stale").hidden = false;
  }
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
