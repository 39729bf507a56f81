// Draws the tokens that views/tokens.py sends. Text is laid out plainly first, and gets a span for each token only as
// it nears the screen, so a long sequence costs little more than its text.

const CHUNK = 256;
const ORIGINS = ["prompt", "generated", "tool_result", "template", "carried_over", "unseen"];
// Where each of a scale's colours begins.
const SURPRISES = [0, 0.1, 0.7, 2.3, 4.6]; // -logprob: below 90%, 50%, 10% and 1%
const GAPS = [0, 0.01, 0.1, 0.5, 1];
const ADVANTAGES = [0, 1 / 3, 2 / 3]; // as shares of the largest in the sequence

const level = (bounds, value) => (Number.isNaN(value) ? bounds.length - 1 : Math.max(bounds.findLastIndex((b) => value >= b), 0));
const words = (name) => name.replace("_", " ");

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function button(label, onclick, disabled = false) {
  return Object.assign(element("button", "", label), { onclick, disabled });
}

function setAddress(changes) {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(changes)) if (value !== null) url.searchParams.set(name, value);
  history.replaceState({}, "", url);
}

class Sequence {
  constructor(data) {
    Object.assign(this, data, { special: new Set(data.special) });
    this.runOf = new Array(this.ids.length);
    this.runs.forEach((run, i) => this.runOf.fill(run, run.start, this.runs[i + 1]?.start));
  }

  // Loops and trainers write 0 where they have no value: for a token that was not sampled, or is masked.
  recorded(values, i) {
    const value = values?.[i] ?? null;
    const isFiller = value === 0 && !(this.runOf[i].kind === "generated" && this.mask?.[i] !== 0);
    return value === null || isFiller ? null : Number(value);
  }

  logprob(i) {
    return this.runOf[i].kind === "generated" || this.mask?.[i] ? this.recorded(this.logprobs, i) : null;
  }

  gap(i) {
    const [trainer, sampled] = [this.recorded(this.trainer, i), this.logprob(i)];
    return trainer === null || sampled === null ? null : trainer - sampled;
  }

  advantage(i) {
    const value = this.advantages?.[i] ?? null;
    return value === null || this.mask?.[i] === 0 ? null : Number(value);
  }

  // Blue pushes a token up and red pushes it down, on one scale for both signs.
  get byAdvantage() {
    const largest = this.ids.reduce((most, _, i) => (Number.isFinite(this.advantage(i)) ? Math.max(most, Math.abs(this.advantage(i))) : most), 0);
    const edge = (rank) => Number((largest * (ADVANTAGES[rank + 1] ?? 1)).toPrecision(2));
    const of = (i) => {
      const value = this.advantage(i);
      if (!value) return value === null ? "none" : value === 0 ? "level" : "unseen";
      return (value > 0 ? "gain" : "loss") + level(ADVANTAGES, Math.abs(value) / largest);
    };
    const ranks = largest ? [...ADVANTAGES.keys()] : [];
    const [gains, losses] = [ranks.map((r) => [`gain${r}`, `to +${edge(r)}`]), ranks.map((r) => [`loss${r}`, `to −${edge(r)}`])];
    return { of, legend: [...losses.reverse(), ["level", "0"], ...gains, ["none", "not trained"]] };
  }

  get colourings() {
    const scale = (bounds, value) => (value === null ? "none" : `heat${level(bounds, Math.abs(value))}`);
    const heat = (labels) => labels.map((label, i) => [`heat${i}`, label]);
    return {
      mask: this.mask && {
        of: (i) => (this.mask[i] ? "trained" : "none"),
        legend: [["trained", "trained (mask 1)"], ["none", "not trained"]],
      },
      origin: {
        of: (i) => this.runOf[i].kind,
        legend: ORIGINS.filter((kind) => this.runs.some((run) => run.kind === kind)).map((kind) => [kind, words(kind)]),
      },
      logprob: this.logprobs && {
        of: (i) => scale(SURPRISES, this.logprob(i)),
        legend: heat(["over 90% likely", "to 50%", "to 10%", "to 1%", "less"]),
      },
      mismatch: this.trainer && this.logprobs && {
        of: (i) => scale(GAPS, this.gap(i)),
        legend: heat(["logprobs within 0.01", "0.1", "0.5", "1", "further apart"]),
      },
      advantage: this.advantages && this.byAdvantage,
    };
  }

  // A row is one reply, or all that lies between two.
  get rows() {
    const rows = [];
    this.runs.forEach((run, i) => {
      const isReply = run.kind === "generated";
      if (isReply || !rows.length || rows.at(-1).isReply) rows.push({ start: run.start, isReply, run });
      if (run.kind === "tool_result" && rows.at(-1).run.kind === "template") rows.at(-1).run = run;
      rows.at(-1).stop = this.runs[i + 1]?.start ?? this.ids.length;
    });
    return rows;
  }

  facts(i) {
    const { kind, turn, tool } = this.runOf[i];
    const [logprob, gap, bytes] = [this.logprob(i), this.gap(i), this.partial[this.ids[i]]];
    const facts = {
      position: i,
      id: this.ids[i] + (this.special.has(this.ids[i]) ? " (special)" : ""),
      text: JSON.stringify(bytes ? this.wholeCharacter(i) : this.texts[i]),
      bytes: bytes && `${bytes}, part of a character`,
      origin: words(kind) + (tool ? ` of ${tool}` : "") + (turn === null ? "" : `, turn ${turn}`),
      mask: this.mask && (this.mask[i] ?? "missing"),
      logprob: logprob === null ? null : `${logprob} (${(100 * Math.exp(logprob)).toPrecision(3)}%)`,
      trainer: gap === null ? this.recorded(this.trainer, i) : `${this.trainer[i]} (${gap > 0 ? "+" : ""}${gap.toFixed(4)})`,
      advantage: this.advantage(i),
      finding: this.flags[i],
    };
    return Object.entries(facts).filter(([, value]) => value !== null && value !== undefined);
  }

  wholeCharacter(i) {
    return this.texts.slice(i, i + 4).find(Boolean) ?? "";
  }

  highest(value) {
    const score = (i) => (Number.isNaN(value(i)) ? Infinity : Math.abs(value(i) ?? 0));
    return this.ids.reduce((best, _, i) => (score(i) > score(best) ? i : best), 0);
  }
}

class View {
  constructor(parent) {
    this.toolbar = element("div", "toolbar");
    this.body = element("div", "sequence");
    this.pinned = element("aside", "card pinned");
    this.tooltip = Object.assign(element("div", "card tooltip"), { hidden: true, role: "tooltip" });
    parent.append(element("div", "rs tokens", this.toolbar, element("div", "replay", this.body, this.pinned), this.tooltip));
    this.observer = new IntersectionObserver(
      (entries) => entries.forEach((entry) => entry.isIntersecting && this.expand(entry.target)),
      { root: document.querySelector("[data-testid=stMain]"), rootMargin: "600px" },
    );
    this.body.onpointermove = (event) => this.hover(event);
    this.body.onpointerleave = () => (this.tooltip.hidden = true);
    this.body.onclick = ({ target }) => target.dataset.token && this.choose(Number(target.dataset.token));

    this.listeners = new AbortController();
    const options = { signal: this.listeners.signal };
    document.addEventListener("keydown", (event) => this.onKey(event), options);
    window.addEventListener("popstate", () => this.showAddress(true), options);
  }

  show(data) {
    const before = this.sequence;
    const sequence = (this.sequence = new Sequence(data));
    if (before?.name !== sequence.name || before.ids.length !== sequence.ids.length) {
      this.observer.disconnect();
      this.chunks = [];
      this.body.replaceChildren(...sequence.rows.map((row) => this.drawRow(row)));
    }
    // A running rollout sends another context with each turn, which must not pull the reader back.
    this.showAddress(before?.request !== sequence.request);
  }

  drawRow({ start, stop, isReply, run }) {
    const text = element("pre", "");
    for (let from = start; from < stop; from += CHUNK) {
      const to = Math.min(from + CHUNK, stop);
      const chunk = Object.assign(element("span", "", this.sequence.texts.slice(from, to).join("")), { from, to });
      this.chunks.push(chunk);
      this.observer.observe(text.appendChild(chunk));
    }
    const name = Object.assign(element("a", "", isReply ? `Turn ${run.turn}` : words(run.kind)), { href: run.address });
    return element("div", isReply ? "stretch reply" : "stretch", element("div", "role", name, element("div", "", start)), text);
  }

  expand(chunk) {
    if (chunk.firstElementChild) return;
    this.observer.unobserve(chunk);
    const spans = this.sequence.texts.slice(chunk.from, chunk.to).map((text, offset) => {
      const span = element("span", "", text);
      span.dataset.token = chunk.from + offset;
      return span;
    });
    chunk.replaceChildren(...spans);
    this.paint(chunk);
  }

  paint(chunk) {
    const { ids, texts, special, flags } = this.sequence;
    [...chunk.children].forEach((span, offset) => {
      const i = chunk.from + offset;
      const marks = { special: special.has(ids[i]), newline: texts[i].startsWith("\n"), flagged: i in flags, chosen: i === this.chosen };
      span.className = [this.colouring.of(i), ...Object.keys(marks).filter((name) => marks[name])].join(" ");
    });
  }

  showAddress(scrolls) {
    const { sequence } = this;
    const address = new URLSearchParams(location.search);
    const { colourings } = sequence;
    const colour = [address.get("colour"), "mask", "origin"].find((name) => Object.hasOwn(colourings, name) && colourings[name]);
    const token = Number(address.get("token") ?? NaN);
    this.colouring = colourings[colour];
    this.chosen = token in sequence.ids ? token : null;

    const choices = Object.entries(colourings).map(([name, isPossible]) => {
      const choice = button(name[0].toUpperCase() + name.slice(1), () => this.change({ colour: name }), !isPossible);
      return Object.assign(choice, { ariaPressed: name === colour, title: isPossible ? "" : "Not on record" });
    });
    const legend = this.colouring.legend.map(([className, label]) => element("span", className, label));
    this.toolbar.replaceChildren(element("div", "choices", ...choices), element("div", "swatches", ...legend));
    this.pinned.replaceChildren(
      this.chosen === null ? element("p", "muted", "Point at a token for its values. Click to keep them here and in the address, and move with the arrow keys.") : this.describe(this.chosen),
      element("div", "row",
        button("Least likely", () => this.choose(sequence.highest((i) => sequence.logprob(i)), "logprob"), !colourings.logprob),
        button("Largest mismatch", () => this.choose(sequence.highest((i) => sequence.gap(i)), "mismatch"), !colourings.mismatch),
        button("Largest advantage", () => this.choose(sequence.highest((i) => sequence.advantage(i)), "advantage"), !colourings.advantage),
      ),
    );
    this.chunks.forEach((chunk) => this.paint(chunk));

    const reply = sequence.runs.find((run) => run.kind === "generated" && String(run.turn) === address.get("turn"));
    if (scrolls && (this.chosen ?? reply?.start)) this.reveal(this.chosen ?? reply.start, "center");
  }

  reveal(token, block) {
    const chunk = this.chunks.find(({ to }) => token < to);
    this.expand(chunk);
    chunk.children[token - chunk.from].scrollIntoView({ block });
  }

  change(changes) {
    setAddress(changes);
    this.showAddress(false);
  }

  choose(token, colour = null) {
    if (!(token in this.sequence.ids)) return;
    this.change({ sequence: this.sequence.sequence, turn: this.sequence.turn, token, colour });
    this.reveal(token, colour ? "center" : "nearest");
  }

  describe(token) {
    const pairs = this.sequence.facts(token).flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
    return element("dl", "facts", ...pairs);
  }

  hover({ target, clientX, clientY }) {
    const { tooltip } = this;
    tooltip.hidden = !target.dataset.token;
    if (tooltip.hidden) return;
    tooltip.replaceChildren(this.describe(Number(target.dataset.token)));
    const isLow = clientY + tooltip.offsetHeight + 20 > innerHeight;
    tooltip.style.left = `${Math.min(clientX + 12, innerWidth - tooltip.offsetWidth - 8)}px`;
    tooltip.style.top = `${isLow ? clientY - tooltip.offsetHeight - 12 : clientY + 18}px`;
  }

  onKey(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move && this.chosen !== null && !event.altKey && !event.metaKey) this.choose(this.chosen + move);
  }

  close() {
    this.observer.disconnect();
    this.listeners.abort();
  }
}

export default function ({ parentElement, data }) {
  const view = (parentElement.view ??= new View(parentElement));
  view.show(JSON.parse(data));
  return () => queueMicrotask(() => parentElement.isConnected || view.close());
}
