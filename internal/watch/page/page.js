// Names and commands come from a sandbox. They only ever enter the page as text nodes, through el().

const $ = id => document.getElementById(id);
const dialog = document.querySelector("dialog");
const readingTime = 400; // a question takes no yes so soon after it moved: the click was meant for another
let state, selected, questionsMoved;

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function button(label, className, action) {
  const node = el("button", className, label);
  node.onclick = () => attempt(action);
  return node;
}

// attempt runs an action and shows how it went.
async function attempt(action) {
  try {
    $("message").textContent = (await action())?.title ?? "";
    $("message").className = "";
  } catch (error) {
    $("message").textContent = error.message;
    $("message").className = "failed";
  }
}

async function call(path, body) {
  const reply = await fetch(path, body && { method: "POST", body: JSON.stringify(body) });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

// fill makes a list show items. It leaves the nodes of unchanged items alone, so that focus, a selection and
// a half-typed code survive. It returns whether anything moved.
function fill(list, items, draw) {
  const old = new Map([...list.children].map(node => [node.item, node]));
  const nodes = (items ?? []).map(item => {
    const key = JSON.stringify(item);
    const node = old.get(key) ?? Object.assign(draw(item), { item: key });
    old.delete(key);
    return node;
  });
  const gone = [...list.children].filter(node => !nodes.includes(node));
  gone.forEach(node => node.remove());
  let moved = gone.length > 0;
  nodes.forEach((node, i) => {
    if (list.children[i] === node) return;
    list.insertBefore(node, list.children[i] ?? null);
    moved = true;
  });
  return moved;
}

const row = (r, ...before) => el("div", "row", ...before, el("span", "label " + r.label, r.label), el("code", "", r.text));

function drawSession(s) {
  const card = el("button", "card",
    el("span", "bar", el("b", "grow clip", s.label), el("span", s.running ? "running" : "faint", s.running ? "running" : "ended")),
    el("code", "clip", s.command), el("span", "faint clip", s.workspace));
  card.title = s.workspace;
  card.ariaCurrent = s.current;
  card.onclick = () => { selected = s.id; draw(); };
  return card;
}

function drawStep(s) {
  const order = { session: s.session, step: s.number };
  const actions = !s.changed ? [] : [
    button("Diff", "", async () => showSheet(await call("diff", order))),
    button("Undo", "", async () => {
      const plan = await call("plan", order);
      return plan.lines ? showSheet(plan, order) : plan;
    }),
  ];
  const facts = [s.time, s.outcome].filter(Boolean).join(" · ");
  return el("article", "card",
    el("div", "bar", el("b", "", s.number ? "Step " + s.number : ""), el("span", "faint grow", facts), ...actions),
    el("code", "title", s.title), ...(s.rows ?? []).map(r => row(r)));
}

function showSheet(report, undo) {
  const styles = [["diff ", "heading"], ["+++ ", "heading"], ["--- ", "heading"], ["@@", "hunk"], ["+", "added"], ["-", "removed"], ["! ", "conflict"]];
  $("sheet-title").textContent = report.title;
  $("sheet-lines").replaceChildren();
  for (const line of report.lines ?? []) {
    $("sheet-lines").append(el("span", styles.find(([start]) => line.startsWith(start))?.[1] ?? "", line + "\n"));
  }
  $("confirm").hidden = !undo;
  $("confirm").textContent = report.conflicts ? "Undo anyway" : "Undo";
  $("confirm").onclick = () => {
    dialog.close();
    attempt(() => call("undo", { ...undo, force: report.conflicts }));
  };
  dialog.showModal();
}

function drawQuestion(q) {
  const code = Object.assign(el("input", ""), {
    hidden: q.factor !== "totp", size: 14, inputMode: "numeric", autocomplete: "one-time-code",
    placeholder: "6-digit code", ariaLabel: "Code from your authenticator app",
  });
  const answer = (allow, scope) => async () => {
    if (allow && performance.now() - questionsMoved < readingTime) return;
    const passkey = allow && q.factor === "webauthn" ? await usePasskey(q.challenge + ":" + scope) : null;
    const typed = code.value;
    code.value = "";
    return call("answer", { session: q.session, answer: { id: q.id, allow, scope, code: typed, passkey } });
  };
  const clock = el("span", "asked clock");
  clock.deadline = Date.parse(q.deadline);
  return el("article", "card question",
    el("div", "bar", el("b", "asked grow", q.factor === "webauthn" ? "Allow this? A yes needs your passkey." : "Allow this?"), clock),
    el("code", "", q.what), el("p", "faint", q.context),
    el("div", "bar", code,
      button("Allow once", "primary", answer(true, "once")), button("For this session", "", answer(true, "session")),
      button("Always", "", answer(true, "always")), el("span", "grow"),
      button("Reject", "denied", answer(false, "once")), button("Reject and stop asking", "denied", answer(false, "session"))));
}

const bytes = text => new TextEncoder().encode(text);
const base64 = buffer => btoa(String.fromCharCode(...new Uint8Array(buffer)));

async function usePasskey(challenge) {
  if (!state.enrolled.passkey_id) throw new Error("Add a passkey first, with the button on the right.");
  const id = Uint8Array.from(atob(state.enrolled.passkey_id), c => c.charCodeAt(0));
  const { response } = await navigator.credentials.get({
    publicKey: { challenge: bytes(challenge), allowCredentials: [{ type: "public-key", id }] },
  });
  return { client_data: base64(response.clientDataJSON), authenticator_data: base64(response.authenticatorData), signature: base64(response.signature) };
}

async function addPasskey() {
  const [ed25519, es256, rs256] = [-8, -7, -257];
  const { response } = await navigator.credentials.create({
    publicKey: {
      challenge: bytes(state.challenge),
      rp: { name: "belay" },
      user: { id: crypto.getRandomValues(new Uint8Array(16)), name: "belay", displayName: "belay approvals" },
      pubKeyCredParams: [es256, ed25519, rs256].map(alg => ({ type: "public-key", alg })),
    },
  });
  return call("enrol", { client_data: base64(response.clientDataJSON), authenticator_data: base64(response.getAuthenticatorData()) });
}

function draw() {
  const sessions = state.sessions ?? [];
  const session = sessions.find(s => s.id === selected) ?? sessions[0];
  if (fill($("questions"), state.questions, drawQuestion)) questionsMoved = performance.now();
  fill($("sessions"), sessions.map(s => ({ ...s, steps: null, events: null, current: s === session })), drawSession);
  fill($("steps"), session?.steps?.map(s => ({ ...s, session: session.id })), drawStep);
  fill($("events"), session?.events, e => row(e, el("span", "faint", e.time)));
  for (const clock of document.querySelectorAll(".clock")) {
    const seconds = Math.max(0, Math.round((clock.deadline - Date.now()) / 1000));
    clock.textContent = `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")} left`;
  }
  $("problem").textContent = state.problem;
  $("enrol").hidden = Boolean(state.enrolled.passkey_id) || !sessions.some(s => s.factor === "webauthn");
  document.title = state.questions?.length ? `(${state.questions.length}) belay needs an answer` : "belay";
}

async function refresh() {
  try {
    state = await call("state");
    draw();
  } catch {
    $("problem").textContent = "belay watch --web has stopped. Start it again and open the new address.";
    $("questions").replaceChildren();
  }
  setTimeout(refresh, 500);
}

$("close").onclick = () => dialog.close();
$("enrol").onclick = () => attempt(addPasskey);
refresh();
