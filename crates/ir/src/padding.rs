//! Proves which nodes need not compute padding tokens.
//!
//! Tokens mix only in attention, where the mask says who is heard, and they leave the token-wise part of a graph only
//! through the few readers in [`Need`]. So the values of the masks, indices and weights of those readers, which depend
//! on no such node, say in each call exactly which tokens can reach an output. Nothing is assumed about those values.

use crate::{Binary, Dim, Graph, NodeId, Op, Products, Step, Value};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// All masks are computed before the first layer, so many different ones would cost more memory than they save.
const MOST_MASKS: usize = 4;

/// What to do about tokens that the attention masks hide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Padding {
    /// Computes them only in calls where they can reach an output.
    #[default]
    Exact,
    /// Always computes them.
    Keep,
    /// Like `Exact`, but their own rows of an output are zero.
    Skip,
}

/// Which tokens of an operand a node depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Those that it gathers.
    Indexed,
    /// Those that it slices out with this step.
    Sliced(i64),
    /// Those for which another operand, with its tokens along `axis`, has an element that is not zero, or else one that is.
    Weighted { operand: usize, axis: usize, by_zeros: bool },
}

/// How a node reads an operand in a call that packs the tokens that it needs, as `[1, tokens, ..]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Whole,
    /// It is packed, along this axis.
    Packed(usize),
    /// It is whole, and its tokens along this axis are picked out first.
    Picked(usize),
    /// It is packed, and put back in place first.
    Spread(Need),
}

#[derive(Clone, Debug)]
pub struct Role {
    /// The token axis of its results, if they are packed.
    pub packed: Option<usize>,
    pub operands: Vec<Reading>,
}

pub struct Packing {
    /// For each node that reads or gives packed values.
    pub roles: Vec<Option<Role>>,
    /// For each node, whether the choice of tokens depends on it. No such node has a role.
    pub decides: Vec<bool>,
}

struct Search<'a> {
    graph: &'a Graph,
    batch: Dim,
    tokens: Dim,
    /// By node: whether it comes from an input that a mask comes from, and whether it comes from a packed value.
    follows_mask: Vec<bool>,
    follows_packed: Vec<bool>,
    roles: Vec<Option<Role>>,
}

impl Search<'_> {
    fn axis(&self, value: Option<Value>) -> Option<usize> {
        self.roles[value?.node.index()].as_ref()?.packed
    }

    fn is_early(&self, value: Option<Value>) -> bool {
        value.is_some_and(|value| !self.follows_packed[value.node.index()])
    }

    fn has_batch(&self, value: Value) -> bool {
        self.graph[value].shape.as_ref().and_then(|shape| shape.first()).is_some_and(|size| size.same(&self.batch))
    }

    /// For a packed operand of a node that is not.
    fn need(&self, node: NodeId, position: usize) -> Option<Need> {
        let (graph, operands) = (self.graph, self.graph.operands(node));
        let rank = |at: usize| Some(graph[operands[at]?].shape.as_ref()?.len());
        let weighted = |operand: usize, inner: usize, by_zeros: bool| {
            let weights = operands[operand].filter(|weights| self.follows_mask[weights.node.index()])?;
            let axis = rank(operand)?.checked_sub(inner + 1)?;
            let has_tokens = graph[weights].shape.as_ref()?[axis].same(&self.tokens);
            let fits = rank(operand) == rank(position) && self.has_batch(weights) && has_tokens;
            (fits && self.is_early(Some(weights))).then_some(Need::Weighted { operand, axis, by_zeros })
        };
        let (inner, is_chosen) = (rank(position)? - 2, operands[1..].iter().all(|&operand| self.is_early(operand)));
        match (&graph[node].op, position) {
            _ if self.axis(operands[position]) != Some(1) => None,
            (Op::Gather(1), 0) if is_chosen => Some(Need::Indexed),
            (Op::Slice { axis: 1, step }, 0) if is_chosen => Some(Need::Sliced(*step)),
            (Op::Binary(Binary::Mul), _) => weighted(1 - position, inner, false),
            (Op::Chain(steps), 0 | 1)
                if matches!(steps[..], [Step::Binary(Binary::Mul) | Step::Reversed(Binary::Mul), ..]) =>
            {
                weighted(1 - position, inner, false)
            }
            (Op::Where, 1 | 2) => weighted(0, inner, position == 2),
            (Op::Matmul, 1) if inner == 1 => weighted(0, 0, false),
            _ => None,
        }
    }

    fn as_reader(&self, node: NodeId) -> Option<Role> {
        let reading = |(position, &operand): (usize, &Option<Value>)| match self.axis(operand) {
            Some(_) => self.need(node, position).map(Reading::Spread),
            None => Some(Reading::Whole),
        };
        Some(Role {
            packed: None,
            operands: self.graph.operands(node).iter().enumerate().map(reading).collect::<Option<_>>()?,
        })
    }

    fn as_token_wise(&self, node: NodeId) -> Option<Role> {
        let (graph, axes) = (self.graph, self.graph.token_axes(node)?);
        let result = graph.results(node)[0];
        (self.has_batch(result) && graph[result].shape.as_ref()?[axes.result].same(&self.tokens)).then_some(())?;
        let reading = |(&operand, wanted): (&Option<Value>, Option<usize>)| match self.axis(operand) {
            Some(axis) => (wanted == Some(axis)).then_some(Reading::Packed(axis)),
            None => Some(wanted.map_or(Reading::Whole, Reading::Picked)),
        };
        let operands = graph.operands(node).iter().zip(axes.operands).map(reading).collect::<Option<_>>()?;
        Some(Role { packed: Some(axes.result), operands })
    }

    /// The keys and values are packed. The queries, and with them the results, may be.
    fn as_attention(&self, node: NodeId) -> Option<Role> {
        let (Op::Attention(how), operands) = (&self.graph[node].op, self.graph.operands(node)) else { return None };
        let is_plain = matches!(how.products, Products::Float | Products::Int8) && how.merge_heads;
        let has_batch = self.has_batch(operands[0]?) && self.graph[node].types[0].shape.as_ref()?.len() == 3;
        (is_plain && has_batch && self.has_batch(self.graph.results(node)[0]) && self.is_early(operands[3]))
            .then_some(())?;
        let mut role = Role { packed: None, operands: vec![Reading::Whole; operands.len()] };
        for (index, view) in how.views.iter().enumerate() {
            match (self.axis(operands[index]), view.token_axis(index)?) {
                (Some(axis), wanted) if axis == wanted => role.operands[index] = Reading::Packed(axis),
                (None, _) if index == 0 => {}
                _ => return None,
            }
        }
        if role.operands[0] != Reading::Whole {
            role.packed = Some(self.graph.token_axes(node)?.result);
        }
        operands[4..].iter().all(|&operand| self.axis(operand).is_none()).then_some(role)
    }

    /// Gives every node its role, with those that are `barred` left whole. Gives the readers that need all tokens.
    fn assign(&mut self, barred: &[bool]) -> Vec<NodeId> {
        let (graph, mut greedy) = (self.graph, vec![]);
        (self.roles, self.follows_packed) = (vec![], vec![]);
        for node in graph.nodes() {
            let operands = graph.operands(node);
            let reads_packed = operands.iter().any(|&operand| self.axis(operand).is_some());
            let role = match &graph[node].op {
                _ if barred[node.index()] => None,
                Op::Attention(_) => self.as_attention(node),
                _ if reads_packed => self.as_reader(node).or_else(|| self.as_token_wise(node)),
                Op::Linear(_) | Op::Norm(_) | Op::Embed(_) | Op::Lookup => self.as_token_wise(node),
                _ => None,
            };
            greedy.extend((reads_packed && role.is_none()).then_some(node));
            let follows =
                role.is_some() || operands.iter().any(|&operand| operand.is_some() && !self.is_early(operand));
            self.follows_packed.push(follows);
            self.roles.push(role);
        }
        greedy
    }
}

impl Packing {
    /// Finds the nodes that can leave out padding, or says why there are none.
    pub fn of(graph: &Graph) -> Result<Self, String> {
        let attentions = graph.nodes().filter(|&node| matches!(graph[node].op, Op::Attention(_)));
        let masked = attentions.filter_map(|node| Some((node, graph.operands(node)[3]?))).collect_vec();
        let &(first, _) = masked.first().ok_or("no attention has a mask")?;
        let Some([batch, tokens, _]) = graph[first].types[0].shape.as_deref() else {
            return Err("its attention does not give a row for each token".into());
        };
        // Dead-row elimination may have left the only attention with few queries.
        let keys = graph.operands(first)[1].and_then(|keys| graph[keys].shape.as_deref());
        let tokens = if let Some([_, own, _]) = keys { own } else { tokens };
        if masked.iter().map(|(_, mask)| mask).unique().count() > MOST_MASKS {
            return Err(format!("it has more than {MOST_MASKS} different masks"));
        }
        let mut barred = graph.needed_by(masked.iter().map(|(_, mask)| *mask));
        let mut follows_mask: Vec<bool> = vec![];
        for node in graph.nodes() {
            let follows = graph.operands(node).iter().flatten().any(|operand| follows_mask[operand.node.index()]);
            follows_mask.push(follows || barred[node.index()] && matches!(graph[node].op, Op::Input(_)));
        }
        let (batch, tokens) = (batch.clone(), tokens.clone());
        let mut search = Search { graph, batch, tokens, follows_mask, follows_packed: vec![], roles: vec![] };
        let mut culprit = None;
        // What a reader of all tokens depends on stays whole. Packing can start again after it.
        while let greedy @ [.., last] = &search.assign(&barred)[..] {
            culprit.get_or_insert(*last);
            let read = greedy.iter().flat_map(|&node| graph.operands(node));
            let needed = graph.needed_by(read.filter(|&operand| search.axis(operand).is_some()).flatten());
            barred.iter_mut().zip(needed).for_each(|(barred, needed)| *barred |= needed);
        }
        if masked.iter().all(|(node, _)| search.roles[node.index()].is_none()) {
            let node = &graph[culprit.unwrap_or(first)];
            return Err(format!("the {} of '{}' takes all tokens", node.op.name(), node.origin.title()));
        }
        let mut evidence =
            masked.iter().filter(|(node, _)| search.roles[node.index()].is_some()).map(|(_, mask)| *mask).collect_vec();
        for (node, role) in graph.nodes().zip(&search.roles).filter_map(|(node, role)| Some((node, role.as_ref()?))) {
            let operands = graph.operands(node);
            evidence.extend(role.needs().flat_map(|need| &operands[need.operands(operands.len())]).flatten());
        }
        Ok(Self { roles: search.roles, decides: graph.needed_by(evidence) })
    }

    /// The token axis of a value, if it is packed.
    pub fn axis(&self, value: Value) -> Option<usize> {
        self.roles[value.node.index()].as_ref()?.packed
    }
}

impl Role {
    pub fn needs(&self) -> impl Iterator<Item = Need> {
        self.operands.iter().filter_map(|reading| if let Reading::Spread(need) = *reading { Some(need) } else { None })
    }
}

impl Need {
    /// The operands whose values say which tokens, among a node's `count`.
    fn operands(self, count: usize) -> std::ops::Range<usize> {
        if let Self::Weighted { operand, .. } = self { operand..operand + 1 } else { 1..count }
    }
}
