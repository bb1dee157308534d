// The types that the page's scripts share. `make lint` checks the scripts against them.

declare const d3: typeof import("d3");
declare const uPlot: typeof import("uplot");
type Plot = import("uplot");

type Child = Node | string | number | false | null | undefined | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>;
type Span = [number, number];
/** Words a number, with that many significant digits. */
type Wording = (value: number, digits?: number) => string;

// What Python sends. Each comment names the file that makes it.

/** JSON has no NaN or infinity, so those arrive as text that `Number` reads. */
type Float = number | string;

/** overview.py */
interface Overview {
  version?: string;
  runs: Run[];
  /** The config keys that the table opens with, and those that hold a seed. */
  keys: string[];
  seeds: string[];
  /** The config that all runs share, which their rows leave out. */
  shared: Record<string, string>;
  /** The metrics that the rows hold, those that the table opens with, and those with no room. */
  metrics: string[];
  columns: string[];
  absent: string[];
  groups: Group[];
  problems: Problem[];
  omissions: string[];
}
interface Group { id: string; label: string }
interface Problem { name: string; message: string }
interface Run {
  name: string;
  id: string;
  version?: string;
  status: string;
  failed: boolean;
  /** Why it ended. */
  reason: string;
  parent: { run_id: string; name: string; step: number } | null;
  started: number | null;
  updated: number | null;
  seconds: Float;
  step: number;
  epoch: number;
  attempts: number;
  /** Why a resume was not exact, or empty. */
  inexact: string;
  tags: Record<string, string>;
  config: Record<string, string>;
  best: { name: string; mode: "min" | "max"; value: Float; step: number } | null;
  metrics: Record<string, [last: Float, min: Float, max: Float]>;
  group: number | null;
  /** Why it does not count in its group, if it does not. groups.py decides both of these. */
  left_out: string;
  diverged: boolean;
  detailed: boolean;
}

/** details.py */
interface Details {
  metrics: CurveName[];
  config: Record<string, string>;
  moments: Moment[];
  problems: string[];
  omissions: string[];
}
interface Extras {
  /** The run as a word in a command. */
  argument: string;
  chapters: Chapter[];
  goodput: Record<Spent | "share", Float>;
  system: (CurveName & { host: string })[];
  epochs: { steps: number[]; numbers: Float[] };
  /** The last one has no `steps` if it has not ended. Outside epochs, `epoch` is 0. */
  passes: { after: number; steps: number | null; epoch: number }[];
  branches: (CurveName & { attempt: number })[];
  ranks: { times: RankTime[]; extremes: { name: string; lowest?: string; highest?: string }[] };
  artifacts: Artifact[];
  inputs: Input[];
  albums: Album[];
  federation: Federation | null;
  problems: string[];
  omissions: string[];
}
interface CurveName { name: string; rank: number; id: string }

/** story.py */
type Spent = "kept" | "redone" | "saving" | "starting" | "down";
interface Chapter {
  number: number | null; began: number; ended: number; spent: Record<Spent, Float>; host: string; ranks: number;
  kind: string; opening: string; first_step: number | null; last_step: number | null; verdict: string; check: string;
  status: string; cause: string; traceback: string; command: { text: string; masked: boolean } | null; hangs: Hang[];
}
interface Hang {
  step: number; time: number; seconds: Float; more: number;
  places: { suspect: boolean; ranks: number[]; hosts: string; where: string; stacks: string }[];
}

/** timeline.py */
interface Moment {
  step: number; time: number; elapsed: Float; kind: string; text: string; mark: string; level: string;
  listed: boolean; rank: number | null;
}

/** ranks.py and artifacts.py. An artifact has no `id` if the page cannot get it. */
interface RankTime { rank: number; steps: number; seconds: Float; data_seconds: Float }
interface Artifact { name: string; word: string; id: string; step: number; time: number; size: number }
interface Input { kind: string; name: string; step: number; time: number; run_id: string; run_name: string; source_step: number }

/** federation.py */
type Cost = "seconds" | "compute_seconds" | "copy_seconds" | "communication_seconds" | "bytes_up" | "bytes_down";
type Client = Record<Cost | "rounds" | "failures" | "examples", Float> &
  { name: string; failure: string; values: Record<string, Float> };
interface Federation {
  rounds: number;
  secure: boolean;
  total: Record<Cost, Float> | null;
  client_count: number;
  clients: Client[];
  charts: { title: string; seconds: boolean; lines: { label: string; id: string; color: number }[] }[];
}

/** attachments.py, files.py, maps.py and output.py */
interface Album { kind: string; name: string; frames: Frame[] }
/** A frame that covers all steps counts its `events`, which tells a live page that it has grown. */
interface Frame { step: number; id: string; width?: number; animated?: boolean; events?: number }
interface TextData { text: string; cut: number }
type Piece = [attempt: number | null, rank: number, stream: string, step: number, text: string];
interface OutputData { pieces: Piece[]; cut: number }
type TableCell = string | number | null | { url: string };
interface TableData { columns: string[]; rows: TableCell[][]; total: number }
interface HistogramData {
  total: number;
  columns: { step: number; edges: Float[]; counts: number[]; sum: Float; sum_squares: Float; non_finite: number }[];
}
interface LayersData { total: number; blocks: string[]; steps: number[]; values: (Float | null)[][] }

/** curves.py */
interface PackedCurve { total: number; steps: string; times: string; values: string; counts?: string; means?: string }

/** packing.py and fitting.py */
interface Embedded { overview: string; packed: [string, string][]; written: number }
interface PackedRun {
  details: Details; extras: Extras; curves: Record<string, PackedCurve>; attachments: Record<string, unknown>;
}

// What the page makes of it.

/** Logged points in order of step. If there are fewer than `total`, each stands for `counts` others. */
interface Curve {
  total: number;
  steps: Float64Array;
  times: Float64Array;
  values: Float64Array;
  counts: Float64Array | null;
  means: Float64Array | null;
}
type CurveKey = [run: Run, id: string];
/** A curve or an attachment that is on show, and the steps at which it is seen closely. */
type Focus = [run: Run, id: string, windows: Span[]];

interface Source {
  live: boolean;
  overview(): Promise<Overview>;
  details(run: Run): Promise<Details>;
  extras(run: Run): Promise<Extras>;
  /** The curves of a set are thinned alike where that is possible. `steps` asks for a closer look, and `whole` for every point. */
  curves(sets: CurveKey[][], steps?: Span, whole?: boolean): Promise<Curve[]>[];
  /** The address of a picture, sound or video, or else of an artifact. */
  address(run: Run, id: string, route?: "attachment" | "artifact"): Promise<string>;
  /** A map has more of its steps in the `windows`, where that is possible. */
  contents<T>(run: Run, id: string, windows?: Span[]): Promise<T>;
  /** Asks that the overview hold this metric, and tells whether it will. */
  require(metric: string): boolean;
  /** An offline page that holds only these runs, and opens at a view. */
  copy(view: string, runs: Run[], focus: Focus[]): Promise<Blob>;
}

/** Everything that a link restores. */
interface View {
  filter: string;
  rows: string;
  sort: string;
  columns: string[] | null;
  /** Which runs are drawn besides those in `on` and except those in `off`: auto, all or none. */
  draw: string;
  on: string[];
  off: string[];
  /** Each drawn setting's place in the palette. */
  colors: Map<string, number>;
  seeds: boolean;
  branches: boolean;
  /** The selected step, and the run and the metric that it was selected in. */
  step: number | null;
  run: string;
  metric: string;
  /** The filter of each logged table. */
  tables: Map<string, string>;
  tab: string;
  charts: string;
  /** step, epoch, time, or `metric:` and a name. */
  x: string;
  smoothing: number;
  log: boolean;
  clip: boolean;
  /** By tab, and by chart. */
  zoom: Map<string, Span>;
  heights: Map<string, Span>;
  large: string[];
  /** The step that each album is turned to. */
  steps: Map<string, number>;
  result: string;
  against: string;
  /** By field: a range of numbers, or a list of texts. */
  brushes: Map<string, (number | string)[]>;
  client: string;
  same: boolean;
  theme: string;
}

/** Something that each run has a value for, under the name that `tracker ls` gives it. */
interface Field {
  key: string;
  /** A word above the title, such as config or last. */
  kind: string;
  title: string;
  /** Whether it is a result, of which seeds have a mean. */
  measured: boolean;
  value(run: Run): number | string | undefined;
  /** The value as a condition reads it. */
  text(run: Run): string | undefined;
  word?: Wording;
}

/** The seeds of one setting, or else one run. */
interface Setting {
  key: string;
  label: string;
  /** The runs that count, and those that are at hand but do not. */
  runs: Run[];
  others: Run[];
  /** Which of the setting's runs are left out or have diverged. Null if it stands for a run as such. */
  notes: string[] | null;
}
interface Spread { mean: number; sd: number; n: number }

interface Style { color: string; dash: number[] }
interface Styled { run: Run; setting: Setting; style: Style }
/** A run on show. Its `extras` are null until they have arrived. */
interface Shown extends Styled { details: Details; extras: Extras | null }

interface Panel {
  title: string;
  node: HTMLElement;
  /** The controls in the toolbar that it obeys. */
  controls?: string[];
  /** Whether it needs no selected run. */
  standalone?: boolean;
  applies(shown: Shown[]): boolean;
  update(shown: Shown[]): void;
  /** What a saved page must keep of it. */
  focus?(): Focus[];
}

interface Column<Row> {
  title: string;
  key?: string;
  kind?: string;
  value(row: Row): number | string | null | undefined;
  cell?(row: Row): Child;
  /** Rows that differ in this are sorted apart. */
  apart?(row: Row): string;
  number?: boolean;
  class?: string;
  /** It replaces the button that sorts. */
  heading?: Child;
}

interface Mark { kind: string; x: number; text: string }
/** A run's curve along the axis. `guessed` is 1 where x lies between known values. */
interface Trace extends Curve { name: string; xs: Float64Array; guessed: Uint8Array | null }
/** Points in order of x. For seeds, `ys` are means over `ns` runs, of which `filled` are interpolated. */
interface Points {
  xs: Float64Array;
  ys: Float64Array;
  steps: Float64Array;
  guessed: Uint8Array | null;
  means: Float64Array | null;
  counts: Float64Array | null;
  seeds: { sds: Float64Array; ns: Uint16Array; filled: Uint16Array } | null;
  /** Whether x turns back as the steps go on, so that no line can join the points. */
  scattered: boolean;
}
interface Smoothed { xs: Float64Array; ys: Float64Array; sds: Float64Array | null }
interface Line extends Points {
  label: string;
  style: Style;
  runs: string[];
  members: (Points & { name: string; total: number })[];
  /** For a mean over ranks, the least and the greatest value at each point. */
  band: { lows: Float64Array; highs: Float64Array } | null;
  abandoned: boolean;
  smoothed: Smoothed | null;
  marks: Mark[];
}
interface LineSpec {
  label: string;
  style: Style;
  /** The seeds of a setting, or one run. */
  members: { item: Shown; id: string }[];
  /** The curves of the least and the greatest value over ranks. */
  band?: string[];
  abandoned?: boolean;
  /** What to point at elsewhere to emphasise it, if that is not its run. */
  tag?: string;
}
/** A logged point that can be selected. */
interface Spot { x: number; y: number; step: number; run: string }
/** What gestures.js steers. Places are in pixels from the corner of its `surface`. */
interface Zoomable {
  figure: Figure;
  range: Span;
  surface(): HTMLElement | undefined;
  /** Where it is being read, or a negative number. */
  cursor(): number;
  xAt(left: number): number;
  /** With no `top`, it reads what is nearest along x. */
  pointAt(left: number, top: number | null): void;
  zoomTo(range: Span): void;
  reset(): void;
  /** Selects the step that is being read. */
  select(): void;
  toSpike?(direction: number): void;
}
interface ChartSpec { title: string; lines(): LineSpec[]; word?: Wording; marked?: boolean; keyed?: boolean }
interface ChartView { axis: string; range: Span | null; heights: Span | null; log: boolean; clip: boolean; word: Wording; step: number | null }
interface Heights { to(y: number): number; from(height: number): number }
/** A plotting area in CSS pixels, and where values lie in it. */
interface Area { width: number; height: number; left(x: number): number; top(y: number): number }
/** An SVG path, which a canvas can paint too. */
interface Shape { d: string; fill?: string; stroke?: string; width?: number; dash?: number[]; alpha?: number; runs?: string[] }
interface Stroke { xs: number[]; ys: number[]; color: string; width: number; dash: number[]; runs: string[] }
interface Tick { at: number; label: string }
interface KeyEntry { label: string; style: Style }
type Row = (string | number | null | undefined)[];
/** What a chart gives to be saved. */
interface Saveable { picture(): SVGSVGElement; key(): KeyEntry[]; signs?(): string; rows(): Row[] | Promise<Row[]> }
