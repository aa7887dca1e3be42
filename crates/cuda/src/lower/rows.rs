//! Operators that work row by row, and the quantizers that end them and other operators.

use super::{Lowering, fault};
use crate::array::Array;
use crate::launch::Launch;
use anyhow::{Result, bail};
use itertools::Itertools;
use qfuse_ir::fused::{Ending, Norm};
use qfuse_ir::{DType, NormKind, Op};

const PIECE: usize = 8;
/// The most pieces that a thread holds in registers.
const MOST_PIECES: usize = 4;
/// These come in pairs, and three pairs fill the common widths exactly.
const MOST_ROTATED_PIECES: usize = 6;
const MOST_LANES: usize = 1024;

/// The four operands of a lookup, or just a tensor.
type Term = [Option<Array>; 4];

#[derive(Default)]
struct Branch {
    weight: Option<Array>,
    shift: Option<Array>,
    smoothing: Option<Array>,
    codes: Option<Array>,
    scales: Option<Array>,
}

/// The arguments of `rows.cu`.
#[derive(Default)]
struct Rows {
    terms: Vec<Term>,
    /// The result in floats, the sum, and the result in its own type.
    results: [Option<Array>; 3],
    branches: [Branch; 2],
    zeros: Option<Array>,
    /// The scale and zero point of a static ending.
    given: [Option<Array>; 2],
}

/// What the kernel of a product or an attention writes.
pub(super) struct Written {
    pub array: Array,
    /// What floats are multiplied by, where it writes their codes.
    pub code_gain: Option<f32>,
}

/// The inverse of an e4m3 scale that is a constant power of two. Multiplying by it is exactly dividing by the scale.
fn exact_gain(ending: Option<Ending>, scale: Option<&Array>) -> Option<f32> {
    let scale = scale.filter(|_| ending == Some(Ending::Static(DType::E4M3)))?.tensor()?.values::<f32>()?[0];
    (scale > 0.0 && scale.to_bits() << 9 == 0).then(|| scale.recip()).filter(|gain| gain.is_normal())
}

/// How a row is spread over threads.
struct Spread {
    lanes: usize,
    pieces: usize,
    threads: usize,
    /// Whether the card is far from full, so that only the time of one row counts.
    is_sparse: bool,
}

impl Spread {
    fn new(rows: usize, width: usize, rotates: bool, multiprocessors: usize) -> Self {
        let (grain, is_sparse) = (if rotates { 2 } else { 1 }, rows * width <= 4096 * multiprocessors);
        let pieces_for = |lanes: usize| width.div_ceil(PIECE * lanes).max(1).next_multiple_of(grain);
        let most = if is_sparse {
            grain
        } else if rotates {
            MOST_ROTATED_PIECES
        } else {
            MOST_PIECES
        };
        let lanes = (2..10).map(|power| 1 << power).find(|&lanes| pieces_for(lanes) <= most).unwrap_or(MOST_LANES);
        Self { lanes, pieces: pieces_for(lanes), threads: lanes.max(if is_sparse { 32 } else { 128 }), is_sparse }
    }
}

fn plain(kind: NormKind) -> Norm {
    Norm::in_f32(kind, 0.0.into())
}

impl Lowering<'_> {
    pub(super) fn rows(&mut self, op: &Op) -> Result<()> {
        let (how, count, each) = match op {
            Op::Softmax => (plain(NormKind::Softmax), 1, 1),
            Op::Lookup => (plain(NormKind::Identity), 1, 4),
            Op::Normalize { kind, epsilon } => (Norm::in_f32(*kind, *epsilon), 1, 1),
            Op::Norm(how) => (how.clone(), 3, 1),
            Op::Embed(how) => (how.clone(), 3, 4),
            Op::TwinNorm(how) => (Norm { ending: Some(Ending::Symmetric), ..how.clone() }, 3, 1),
            _ => bail!("it does not work by row"),
        };
        let term = |term: usize| [0, 1, 2, 3].map(|index| self.optional(term * each + index).filter(|_| index < each));
        let (mut rows, after) = (Rows { terms: (0..count).map(term).collect(), ..Rows::default() }, count * each);
        let shape = self.shape(0)?;
        (rows.branches[0].weight, rows.branches[0].shift) = (self.optional(after), self.optional(after + 1));
        if let Op::TwinNorm(_) = op {
            rows.results[1] = self.wanted_result(0)?;
            for (index, branch) in rows.branches.iter_mut().enumerate() {
                let [weight, shift, smoothing] = [0, 1, 2].map(|offset| self.optional(after + 3 * index + offset));
                let (codes, scales) = (Some(self.result(1 + 2 * index)?), Some(self.result(2 + 2 * index)?));
                *branch = Branch { weight, shift, smoothing, codes, scales };
            }
            return self.launch_rows(&how, &shape, rows);
        }
        for result in 0..if count == 3 { 3 } else { 1 } {
            rows.results[result] = self.wanted_result(result)?;
        }
        if how.ending == Some(Ending::Dynamic) {
            let floats = rows.results[0].take().map_or_else(|| self.result(0), Ok)?;
            rows.results[0] = Some(floats.clone());
            self.launch_rows(&Norm { ending: None, ..how }, &shape, rows)?;
            return self.end(Ending::Dynamic, &floats, [after + 2, 3]);
        }
        if let Some(ending) = how.ending {
            self.add_ending(&mut rows, ending, [after + 2, 3])?;
        }
        self.launch_rows(&how, &shape, rows)
    }

    pub(super) fn quantizer(&mut self, op: &Op) -> Result<()> {
        let endings = [Ending::PerToken, Ending::Rotated, Ending::Symmetric, Ending::Fp8];
        let ending = endings.into_iter().find(|ending| ending.op() == *op).unwrap_or(Ending::Dynamic);
        self.end(ending, &self.operand(0), [1, 0])
    }

    /// `first` has the positions of the ending's first operand and first result among the node's.
    fn add_ending(&mut self, rows: &mut Rows, ending: Ending, [operand, result]: [usize; 2]) -> Result<()> {
        rows.branches[0].codes = Some(self.result(result)?);
        if let Ending::Static(_) = ending {
            rows.given = [self.optional(operand), self.optional(operand + 1)];
            return Ok(());
        }
        (rows.branches[0].smoothing, rows.branches[0].scales) =
            (self.optional(operand), Some(self.result(result + 1)?));
        rows.zeros =
            (!matches!(ending, Ending::Symmetric | Ending::Fp8)).then(|| self.result(result + 2)).transpose()?;
        Ok(())
    }

    /// For a product or an attention. Codes that need nothing from the rest of their row take the place of the floats.
    pub(super) fn written(&mut self) -> Result<Written> {
        let code_gain = exact_gain(self.graph[self.node].op.ending(), self.optional(8).as_ref())
            .filter(|_| !self.is_read(self.value(0)));
        Ok(Written { array: self.result(usize::from(code_gain.is_some()))?, code_gain })
    }

    /// Follows that kernel with its ending, if one is left to do.
    pub(super) fn finish(&mut self, Written { array, code_gain }: &Written) -> Result<()> {
        let ending = self.graph[self.node].op.ending().filter(|_| code_gain.is_none());
        ending.map_or(Ok(()), |ending| self.end(ending, array, [8, 1]))
    }

    /// Quantizes floats that are all there.
    fn end(&mut self, ending: Ending, x: &Array, first: [usize; 2]) -> Result<()> {
        let mut rows = Rows { terms: vec![[Some(x.clone()), None, None, None]], ..Rows::default() };
        self.add_ending(&mut rows, ending, first)?;
        let is_plain = matches!(ending, Ending::PerToken | Ending::Fp8) && rows.branches[0].smoothing.is_none();
        match ending {
            Ending::Dynamic => self.long_rows(&x.reshaped(&[x.count()]), &rows, true),
            _ if is_plain && x.size(1) > MOST_LANES * MOST_PIECES * PIECE => self.long_rows(x, &rows, false),
            _ => self.launch_rows(&Norm { ending: Some(ending), ..plain(NormKind::Identity) }, &x.shape, rows),
        }
    }

    fn long_rows(&mut self, x: &Array, ending: &Rows, is_dynamic: bool) -> Result<()> {
        let (rows, width) = (x.leading(1).iter().product::<usize>(), x.size(1));
        let parts = width.div_ceil(256 * 2 * PIECE).min((8 * self.card.multiprocessors).div_ceil(rows)).max(1);
        let reaches = self.scratch(DType::F32, &[rows, parts, 2])?;
        for codes in [None, ending.branches[0].codes.as_ref()] {
            let launch = Launch::new("extent", rows * parts, 256)
                .constant("WHOLE", width % PIECE == 0)
                .constant("DYNAMIC", is_dynamic)
                .pointer("x", x)
                .pointer("reaches", &reaches)
                .pointer("codes", codes)
                .pointer("scales", ending.branches[0].scales.as_ref())
                .pointer("zeros", ending.zeros.as_ref())
                .int("width", width)
                .int("parts", parts);
            self.push(launch);
        }
        Ok(())
    }

    /// Adds a term to a launch. One that is broadcast other than by repeating as a whole is expanded first.
    fn with_term(&mut self, launch: Launch, index: usize, term: Term, leading: &[usize]) -> Result<Launch> {
        let [mut rows, mut indices, mut scales, mut zeros] = term;
        let own = indices.as_ref().map(|indices| &indices.shape[..]).or(rows.as_ref().map(|rows| rows.leading(1)));
        let own = own.unwrap_or(leading).iter().copied().skip_while(|&size| size == 1).collect_vec();
        let count: usize = own.iter().product();
        let repeats = leading.ends_with(&own) && count < leading.iter().product();
        if !leading.ends_with(&own) {
            let by_row = [&mut rows, &mut scales, &mut zeros].into_iter().flatten().filter(|_| indices.is_none());
            for array in by_row.filter(|array| array.count() > 1 || array.rank() > 0) {
                *array = self.copied(&array.broadcast(&[leading, &[array.size(1)]].concat()), array.dtype)?;
            }
            indices = indices.map(|indices| self.copied(&indices.broadcast(leading), indices.dtype)).transpose()?;
        }
        let entries = rows.as_ref().filter(|_| indices.is_some()).map(|table| table.shape[0]);
        let check = entries.map_or(Ok(0), |_| self.check(entries))?;
        let step = |array: &Option<Array>| isize::from(array.as_ref().is_some_and(|array| array.count() > 1));
        let sizes = [
            if repeats { count as isize } else { 0 },
            entries.unwrap_or(0) as isize,
            step(&scales),
            step(&zeros),
            check,
        ];
        let pointers = [("term", rows), ("indices", indices), ("term_scales", scales), ("term_zeros", zeros)];
        let launch = pointers
            .iter()
            .fold(launch, |launch, (name, array)| launch.pointer(&format!("{name}{index}"), array.as_ref()));
        Ok(launch.list(&format!("term_sizes{index}"), &sizes))
    }

    fn launch_rows(&mut self, how: &Norm, shape: &[usize], rows: Rows) -> Result<()> {
        let (&width, leading) = shape.split_last().unwrap_or((&1, &[]));
        let (count, rotates) = (leading.iter().product::<usize>(), how.ending == Some(Ending::Rotated));
        let Spread { lanes, pieces, threads, is_sparse } =
            Spread::new(count, width, rotates, self.card.multiprocessors);
        let spills = lanes == MOST_LANES && pieces > MOST_PIECES;
        let copies = 1 + usize::from(rows.branches[1].codes.is_some());
        // Left alone, the compiler spends registers on early loads, and too few rows are in flight.
        let blocks = if is_sparse || copies > 1 || pieces > MOST_PIECES { 1 } else { (768 / threads).max(1) };
        let spill = spills.then(|| self.scratch(DType::F32, &[copies, count, pieces * lanes * PIECE])).transpose()?;
        let mut columns =
            rows.branches.iter().flat_map(|branch| [&branch.weight, &branch.shift, &branch.smoothing]).flatten();
        let ending = match how.ending {
            Some(Ending::Static(_)) => "Static".into(),
            Some(ending) => format!("{ending:?}"),
            None => "None".into(),
        };
        let mut launch = Launch::new("rows", count.div_ceil(threads / lanes), threads)
            .define("KIND", format_args!("{:?}", how.kind))
            .define("ENDING", ending)
            .alias("Sum", how.sum)
            .alias("Rounding", how.rounding)
            .constant("THREADS", threads)
            .constant("BLOCKS", blocks)
            .constant("LANES", lanes)
            .constant("PIECES", if spills { 0 } else { pieces })
            .constant("WHOLE", width % PIECE == 0)
            .constant("FILLED", !spills && width == lanes * pieces * PIECE)
            .constant("EARLY", is_sparse && lanes < 512 && columns.all(Array::is_constant))
            .int("rows", count)
            .int("width", width)
            .int("pieces", pieces)
            .float("inverse_width", (width as f32).recip())
            .float("epsilon", how.epsilon.0)
            .pointer("fault", &fault());
        let mut terms = rows.terms.into_iter();
        for index in 0..3 {
            launch = self.with_term(launch, index, terms.next().unwrap_or_default(), leading)?;
        }
        for (index, Branch { weight, shift, smoothing, codes, scales }) in rows.branches.iter().enumerate() {
            let named =
                [("weight", weight), ("shift", shift), ("smoothing", smoothing), ("codes", codes), ("scales", scales)];
            launch = named
                .iter()
                .fold(launch, |launch, (name, array)| launch.pointer(&format!("{name}{index}"), array.as_ref()));
        }
        let ([out, sum, rounded], [scale, zero]) = (rows.results, rows.given);
        let named = [
            ("out", out),
            ("sum", sum),
            ("rounded", rounded),
            ("zeros", rows.zeros),
            ("given_scale", scale),
            ("given_zero", zero),
            ("spill", spill),
        ];
        self.push(named.iter().fold(launch, |launch, (name, array)| launch.pointer(name, array.as_ref())));
        Ok(())
    }
}
