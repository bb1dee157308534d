"use strict";
// The panel of the files that runs kept, and of what each run took from another.

/** @implements {Panel} */
class ArtifactsPanel {
  title = "Artifacts";
  controls = ["names"];
  /** @type {Table<Shown & Artifact>} */
  #files = stackingTable();
  /** @type {Table<Shown & Input>} */
  #lineage = stackingTable();
  #cards = [section("Files", this.#files.node), section("Lineage", this.#lineage.node)];
  node = el("div", { class: "stack" }, this.#cards);

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
  }

  /** @param {Shown[]} shown */
  applies(shown) {
    return shown.some(({ extras }) => extras?.artifacts.length || extras?.inputs.length);
  }

  /** @param {Shown[]} shown */
  update(shown) {
    const { page } = this;
    /** @template {{name: string}} T @param {(item: Shown) => T[] | undefined} of */
    const rows = (of) => shown.flatMap((item) => (of(item) ?? []).filter(({ name }) => matchesWords(name, page.view.charts)).map((each) => ({ ...item, ...each })));
    const [files, inputs] = [rows(({ extras }) => extras?.artifacts), rows(({ extras }) => extras?.inputs)];
    const readers = d3.group(inputs.filter(({ kind }) => kind === "artifact"), (input) => input.run_id);
    /** A folder is read by its own name, and kept file by file. @param {Shown & Artifact} file */
    const readBy = ({ run, name, step }) => [...new Set(readers.get(run.id)?.filter((input) =>
      input.source_step === step && `${name}/`.startsWith(`${input.name}/`)).map((input) => input.run.name))].join(", ");
    this.#files.show([
      RUN_COLUMN,
      { title: "Name", class: "text", value: (row) => row.name },
      stepColumn(page), CLOCK_COLUMN,
      { title: "Size", number: true, value: (row) => row.size, cell: (row) => format.bytes(row.size) },
      { title: "Read by selected runs", class: "text", value: readBy },
      { title: "Get", class: "wrap", value: () => null, cell: (row) => this.#getter(row) },
    ], files, selectedRows(page));

    const names = new Map(page.fields?.overview.runs.map((run) => [run.id, run.name]));
    this.#cards[1].hidden = !inputs.length;
    this.#lineage.show([
      RUN_COLUMN, stepColumn(page), CLOCK_COLUMN,
      { title: "Read", class: "text", value: (row) => row.name, cell: (row) => [badge(row.kind), row.name] },
      { title: "From", class: "wrap", value: (row) => `${names.get(row.run_id) ?? row.run_name} at step ${format.whole(row.source_step)}` },
    ], inputs, selectedRows(page));
  }

  /** A file is only ever saved, so nothing in it can run in the page. @param {Shown & Artifact} artifact */
  #getter({ run, extras, id, name, word, step }) {
    if (!id) return [muted("This page has no room for it."), commandBox(`tracker get ${extras?.argument} --step ${step} -- ${word}`)];
    const save = async () => el("a", { href: await this.page.source.address(run, id, "artifact"), download: name.split("/").at(-1) }).click();
    return button("Download", save, { "aria-label": `Download ${name} of ${run.name}, step ${step}`, "data-file": id });
  }
}
