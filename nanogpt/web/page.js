// What the server cannot know: which tab this is, its time zone, and whether its user is in the middle of an edit.
(() => {
  const PAUSE_MS = 600; // in typing, after which the number is sent
  const SETTLE_MS = 2500; // after an edit, while a refresh may still carry the number from before it
  const UNCHANGED = { __type__: "update" };

  function tabId() {
    const fresh = crypto.getRandomValues(new Uint32Array(4)).join("");
    try {
      return (sessionStorage.nanogptTab ??= fresh); // outlasts a reload, and no other tab shares it
    } catch {
      return fresh;
    }
  }

  let heldUntil = 0;
  let unsent = null;
  let isEmpty = false;

  function sendSteps() {
    if (unsent === null) return;
    clearTimeout(unsent);
    unsent = null;
    document.getElementById("send-steps").click();
  }

  function onSlider(type, listener) {
    document.addEventListener(type, (event) => event.target.matches?.("#steps input") && listener(event.target));
  }

  function endEdit() {
    sendSteps();
    heldUntil = Math.min(heldUntil, Date.now() + SETTLE_MS);
  }

  onSlider("pointerdown", (input) => input.type === "range" && (heldUntil = Infinity));
  onSlider("input", (input) => {
    heldUntil = Infinity;
    isEmpty = input.value === "";
    clearTimeout(unsent);
    unsent = isEmpty ? null : setTimeout(sendSteps, PAUSE_MS);
  });
  for (const type of ["pointerup", "pointercancel", "change"]) {
    onSlider(type, (input) => input.type === "range" && endEdit());
  }
  onSlider("focusout", () => {
    // Gradio has just moved the number into the slider's range. An empty box gets the server's number back instead.
    if (heldUntil === Infinity && isEmpty) heldUntil = 0;
    if (heldUntil === Infinity) unsent ??= 0;
    endEdit();
  });

  let isPlanStale = false; // the form has changed since it was sent

  function inView(html, id = "plan") {
    setTimeout(() => {
      if (document.activeElement.matches("input, textarea")) return; // the user has gone on to a field
      const element = document.getElementById(id);
      element?.scrollIntoView({ block: element.offsetHeight > innerHeight / 2 ? "start" : "nearest" });
    }, 100); // once it is drawn
    return html;
  }

  let refreshes = 0;

  window.nanogpt = {
    browser: () => [tabId(), Intl.DateTimeFormat().resolvedOptions().timeZone],

    refresh(tab) {
      return tab && !document.getElementById(tab)?.offsetParent ? UNCHANGED : String(++refreshes);
    },

    ifLatest(request, reply) {
      const [answered, updates] = JSON.parse(reply);
      return answered === request ? updates : updates.map(() => UNCHANGED);
    },

    pick(picked, setting, name) {
      return name == null ? UNCHANGED : JSON.stringify({ ...JSON.parse(picked || "{}"), [setting]: name });
    },

    slider(state) {
      if (!state || Date.now() < heldUntil) return UNCHANGED;
      const [value, maximum, interactive] = JSON.parse(state);
      return { ...UNCHANGED, maximum, value, interactive };
    },

    formChanged() {
      isPlanStale = true;
      return "";
    },

    formSent(waiting) {
      isPlanStale = false;
      return inView(waiting);
    },

    planCame(plan) {
      return isPlanStale ? "" : inView(plan);
    },

    createEnded(refusal) {
      return inView(refusal, refusal ? "plan" : "top");
    },
  };
})();
