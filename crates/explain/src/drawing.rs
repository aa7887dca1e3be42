//! A graph before and after fusion, side by side, with a band for each kernel and repeated layers folded.

use crate::layout::{Band, Layout, NODE_HEIGHT, Node, Ranked};
use crate::pairing::{Pairing, Row, is_weights, producer, signature, sources};
use crate::repeats::{self, Repeat};
use itertools::Itertools;
use qfuse_ir::{Graph, NodeId, Op};
use qfuse_measure::report::{Family, Kernel, Report};
use serde::Serialize;
use std::collections::{HashMap, HashSet};

/// A graph with more operators than this, once folded, is drawn only so far.
const MOST_DRAWN: usize = 3000;
/// Of the page's monospace font.
const CHARACTER_WIDTH: f32 = 6.7;
const LONGEST_LABEL: usize = 24;
/// Room for the heading of a folded layer.
const FOLD_MARGIN: f32 = 14.0;

#[derive(Serialize)]
pub(crate) struct Drawing {
    inside: Option<usize>,
    height: f32,
    sides: [Side; 2],
    stripes: Vec<Stripe>,
    folds: Vec<Fold>,
    kernels_not_drawn: usize,
}

#[derive(Serialize)]
struct Side {
    width: f32,
    edges: String,
    shapes: Vec<Shape>,
}

#[derive(Default, Serialize)]
struct Shape {
    x: f32,
    y: f32,
    width: f32,
    height: f32,
    label: String,
    tip: String,
    /// `None` for inputs and outputs.
    family: Option<Family>,
    is_missed: bool,
    /// Its place in the report, if it is a kernel.
    number: Option<usize>,
}

/// The figures of one kernel, or of its like in all the layers of a fold.
#[derive(Serialize)]
struct Stripe {
    top: f32,
    height: f32,
    number: usize,
    precisions: Vec<(usize, String)>,
    bytes_saved: Option<i64>,
    median_ms: Option<f64>,
    snr_db: Option<f64>,
}

#[derive(Serialize)]
struct Fold {
    top: f32,
    height: f32,
    times: usize,
}

/// The rows that one band stands for. The first is drawn.
type Alike<'a> = Vec<&'a Row>;

fn layers(Pairing { after, rows, .. }: &Pairing) -> Vec<Repeat> {
    let places: HashMap<NodeId, usize> = rows.iter().enumerate().map(|(place, row)| (row.kernel, place)).collect();
    let reads = |(place, row): (usize, &Row)| sources(after, row.kernel).map(move |source| (source, place));
    let last_reads: HashMap<NodeId, usize> = rows.iter().enumerate().flat_map(reads).collect();
    let spans = last_reads.iter().filter_map(|(source, &last)| Some((*places.get(source)?, last))).collect_vec();
    // A layer starts where the fewest values cross.
    let crossing = |at: usize| spans.iter().filter(|&&(made, last)| made < at && at <= last).count();
    repeats::find(&rows.iter().map(|row| signature(after, row.kernel)).collect_vec(), crossing)
}

/// What is drawn of one of the two graphs.
#[derive(Default)]
struct Sketch {
    nodes: Vec<Node>,
    shapes: Vec<Shape>,
    /// For each node of the graph, the shape that stands for it.
    drawn_as: HashMap<NodeId, usize>,
}

impl Sketch {
    /// `members` gives the nodes of a row, and `shape` what to draw for one of them.
    fn new(
        graph: &Graph,
        bands: &[Alike],
        members: impl Fn(&Row) -> &[NodeId],
        shape: impl Fn(&Row, NodeId) -> Shape,
    ) -> Self {
        let mut sketch = Self::default();
        let outputs = graph.outputs.iter().map(|(name, value)| (producer(graph, value.node), name)).into_group_map();
        for (band, rows) in bands.iter().enumerate() {
            for (place, &node) in members(rows[0]).iter().enumerate() {
                let read = sources(graph, node).filter_map(|source| sketch.source(graph, source, band)).unique();
                let read = read.collect();
                let own = sketch.add(band, shape(rows[0], node), read);
                // Counted from the end, since the first layer may also hold what all of them share.
                let from_end = members(rows[0]).len() - 1 - place;
                let alike = rows.iter().filter_map(|row| members(row).iter().nth_back(from_end)).collect_vec();
                sketch.drawn_as.extend(alike.iter().map(|&&node| (node, own)));
                let names = alike.iter().filter_map(|node| outputs.get(node)).flatten().collect_vec();
                if let Some(first) = names.first() {
                    sketch.add(band, port(first, names.iter().join("\n")), vec![own]);
                }
            }
        }
        sketch
    }

    /// An input is drawn where it is first read.
    fn source(&mut self, graph: &Graph, node: NodeId, band: usize) -> Option<usize> {
        match &graph[node].op {
            op @ Op::Input(input) if !is_weights(op) && !self.drawn_as.contains_key(&node) => {
                let own = self.add(band, port(&input.name, format!("{}\n{}", input.name, input.ty)), vec![]);
                Some(*self.drawn_as.entry(node).or_insert(own))
            }
            _ => self.drawn_as.get(&node).copied(),
        }
    }

    fn add(&mut self, band: usize, mut shape: Shape, sources: Vec<usize>) -> usize {
        if let Some((cut, _)) = shape.label.char_indices().nth_back(LONGEST_LABEL) {
            shape.label = format!("…{}", shape.label[cut..].chars().skip(2).format(""));
        }
        shape.width = (shape.label.chars().count() as f32 * CHARACTER_WIDTH).ceil() + NODE_HEIGHT;
        self.nodes.push(Node { band, width: shape.width, sources });
        self.shapes.push(shape);
        self.shapes.len() - 1
    }

    fn finish(self, bands: &[Band]) -> Side {
        let Layout { width, centres, edges } = Ranked::new(&self.nodes, bands.len()).place(bands);
        let placed = |(shape, (x, y))| Shape { x, y, height: NODE_HEIGHT, ..shape };
        Side { width, edges, shapes: self.shapes.into_iter().zip(centres).map(placed).collect() }
    }
}

fn port(name: &str, tip: String) -> Shape {
    Shape { label: name.into(), tip, ..Shape::default() }
}

impl Stripe {
    fn new(rows: &Alike, (top, height): Band, report: &Report) -> Self {
        let kernels = || rows.iter().map(|row| &report.kernels[row.number]);
        Self {
            top,
            height,
            number: rows[0].number,
            precisions: kernels().map(|kernel| kernel.precision.clone()).sorted().dedup_with_count().collect(),
            bytes_saved: kernels().filter_map(|kernel| kernel.bytes_saved).reduce(i64::saturating_add),
            median_ms: kernels().map(|kernel| kernel.median_ms).sum(),
            snr_db: kernels().filter_map(|kernel| kernel.snr_db).reduce(f64::min),
        }
    }
}

impl Drawing {
    pub fn new(pairing: &Pairing, report: &Report) -> Self {
        let Pairing { before, after, inside, ref rows } = *pairing;
        let layers = layers(pairing);
        let layer_of = |row: usize| layers.iter().find(|layer| layer.all().contains(&row));
        let (mut starts, mut bands, mut drawn) = (vec![], Vec::<Alike>::new(), 0);
        for row in 0..rows.len() {
            let Repeat { start, length, times } = *layer_of(row).unwrap_or(&Repeat { start: row, length: 1, times: 1 });
            if row < start + length && drawn < MOST_DRAWN {
                drawn += 1 + rows[row].replaced.len();
                starts.push(row);
                bands.push(rows[row..].iter().step_by(length).take(times).collect());
            }
        }

        let missed: HashSet<&str> = report.not_fused.iter().flat_map(|miss| &miss.nodes).map(String::as_str).collect();
        let shape = |graph: &Graph, node: NodeId, Kernel { op, family, result, nodes, .. }: &Kernel| Shape {
            label: op.clone(),
            tip: nodes.iter().chain([result]).join("\n"),
            family: Some(*family),
            is_missed: graph[node].origin.names().any(|name| missed.contains(name)) && *family != Family::Attention,
            ..Shape::default()
        };
        let sketches = [
            Sketch::new(before, &bands, |row| &row.replaced, |_, node| shape(before, node, &Kernel::new(before, node))),
            Sketch::new(
                after,
                &bands,
                |row| std::slice::from_ref(&row.kernel),
                |row, node| Shape { number: Some(row.number), ..shape(after, node, &report.kernels[row.number]) },
            ),
        ];

        let [left, right] = sketches.each_ref().map(|sketch| Ranked::new(&sketch.nodes, bands.len()));
        let (mut places, mut folds, mut height) = (vec![], Vec::<Fold>::new(), 0.0);
        for (band, &row) in starts.iter().enumerate() {
            let layer = layer_of(row);
            if let Some(layer) = layer.filter(|layer| layer.start == row) {
                height += FOLD_MARGIN;
                folds.push(Fold { top: height, height: 0.0, times: layer.times });
            }
            places.push((height, left.least_height(band).max(right.least_height(band))));
            height += places[band].1;
            if let Some((_, fold)) = layer.zip(folds.last_mut()) {
                fold.height = height - fold.top;
            }
        }
        Self {
            inside,
            height,
            sides: sketches.map(|sketch| sketch.finish(&places)),
            stripes: bands.iter().zip(&places).map(|(rows, &place)| Stripe::new(rows, place, report)).collect(),
            folds,
            kernels_not_drawn: rows.len() - bands.iter().map(Vec::len).sum::<usize>(),
        }
    }
}
