//! Graphs as egg terms.
//!
//! An operator is `(name attributes operands...)`, with the attributes as a leaf of their own so that a pattern can
//! bind them; operators without attributes have no such leaf. `_` is an absent operand. An operator with several
//! results is a tuple, which `get0`, `get1` and so on take apart.

use egg::{Analysis, DidMerge, FromOp, Id, Language, Symbol};
use indexmap::IndexSet;
use qfuse_ir::{Op, Tensor, Type, infer};
use smallvec::{SmallVec, smallvec};
use std::{collections::HashMap, convert::Infallible, fmt};

pub(crate) type EGraph = egg::EGraph<Term, Facts>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Head {
    Absent,
    /// An input, a constant or sizes, by its index among the interned operators. Weights are never copied.
    Source(usize),
    Attributes(usize),
    Get(usize),
    Apply(Symbol),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Term {
    pub head: Head,
    pub children: SmallVec<[Id; 4]>,
}

impl Language for Term {
    type Discriminant = Head;

    fn discriminant(&self) -> Head {
        self.head
    }

    fn matches(&self, other: &Self) -> bool {
        self.head == other.head && self.children.len() == other.children.len()
    }

    fn children(&self) -> &[Id] {
        &self.children
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.children
    }
}

impl FromOp for Term {
    type Error = Infallible;

    fn from_op(name: &str, children: Vec<Id>) -> Result<Self, Infallible> {
        let head = match name.strip_prefix("get").and_then(|index| index.parse().ok()) {
            Some(index) => Head::Get(index),
            None if name == "_" => Head::Absent,
            None => Head::Apply(name.into()),
        };
        Ok(Self { head, children: children.into() })
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.head)
    }
}

/// What is known of a class.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fact {
    /// One for a value, several for a tuple, none for attributes and the absent operand.
    pub types: Vec<Type>,
    /// Whether it depends on constants alone, and so will be folded.
    pub constant: bool,
    /// For a source or for attributes.
    pub op: Option<Op>,
}

impl Fact {
    pub fn tensor(&self) -> Option<&Tensor> {
        if let Some(Op::Constant(tensor)) = &self.op { Some(tensor) } else { None }
    }
}

#[derive(Default)]
pub(crate) struct Facts {
    interned: IndexSet<Op>,
    /// For each name, the operator if it has no attributes.
    plain: HashMap<Symbol, Option<Op>>,
    /// The fact of the term that is being added. Inference can fail, so it runs before egg is asked.
    next: Fact,
}

impl Analysis<Term> for Facts {
    type Data = Fact;

    fn make(egraph: &mut EGraph, _: &Term, _: Id) -> Fact {
        std::mem::take(&mut egraph.analysis.next)
    }

    fn remake(egraph: &mut EGraph, _: &Term, id: Id) -> Fact {
        egraph[id].data.clone()
    }

    /// Equal values have equal types, so nothing that was inferred from either side changes.
    fn merge(&mut self, kept: &mut Fact, other: Fact) -> DidMerge {
        kept.constant |= other.constant;
        if kept.op.is_none() && other.op.is_some() {
            (kept.op, kept.types) = (other.op, other.types);
        }
        DidMerge(false, false)
    }
}

fn add(egraph: &mut EGraph, head: Head, children: SmallVec<[Id; 4]>, fact: Fact) -> Id {
    egraph.analysis.next = fact;
    egraph.add(Term { head, children })
}

pub(crate) fn absent(egraph: &mut EGraph) -> Id {
    add(egraph, Head::Absent, smallvec![], Fact { constant: true, ..Fact::default() })
}

/// The operator of this name, if it has no attributes.
pub(crate) fn plain_op(egraph: &mut EGraph, name: Symbol) -> Option<Op> {
    egraph.analysis.plain.entry(name).or_insert_with(|| Op::without_attributes(name.as_str())).clone()
}

/// The term for an operator and its fact, unless the operands do not fit it. Those left off at the end are absent.
pub(crate) fn term(egraph: &mut EGraph, op: Op, operands: &[Id]) -> Option<(Term, Fact)> {
    let mut children: SmallVec<[Id; 4]> = operands.iter().map(|&operand| egraph.find(operand)).collect();
    children.resize(op.arity().unwrap_or(0).max(operands.len()), absent(egraph));
    let types: Vec<Option<&Type>> = children.iter().map(|&child| egraph[child].data.types.first()).collect();
    let types = infer::types(&op, &types).ok()?;
    if children.is_empty() && !op.is_kernel() {
        let head = Head::Source(egraph.analysis.interned.insert_full(op.clone()).0);
        return Some((Term { head, children }, Fact { types, constant: matches!(op, Op::Constant(_)), op: Some(op) }));
    }
    let (name, constant) = (Symbol::from(op.name()), children.iter().all(|&child| egraph[child].data.constant));
    if plain_op(egraph, name).is_none() {
        let head = Head::Attributes(egraph.analysis.interned.insert_full(op.clone()).0);
        children.insert(0, add(egraph, head, smallvec![], Fact { types: vec![], constant: true, op: Some(op) }));
    }
    Some((Term { head: Head::Apply(name), children }, Fact { types, constant, op: None }))
}

pub(crate) fn insert(egraph: &mut EGraph, term: Term, fact: Fact) -> Id {
    add(egraph, term.head, term.children, fact)
}

/// The class of each result of a value or tuple.
pub(crate) fn results(egraph: &mut EGraph, id: Id) -> Vec<Id> {
    let Fact { types, constant, .. } = egraph[id].data.clone();
    if types.len() == 1 {
        return vec![id];
    }
    let get = |(index, ty)| add(egraph, Head::Get(index), smallvec![id], Fact { types: vec![ty], constant, op: None });
    types.into_iter().enumerate().map(get).collect()
}

/// The operator and operands of a source or an application.
pub(crate) fn decode<'a>(egraph: &'a EGraph, term: &'a Term) -> Option<(&'a Op, &'a [Id])> {
    match term.head {
        Head::Source(index) => Some((&egraph.analysis.interned[index], &[])),
        Head::Apply(name) => match &egraph.analysis.plain[&name] {
            Some(op) => Some((op, &term.children)),
            None => Some((egraph[term.children[0]].data.op.as_ref()?, &term.children[1..])),
        },
        _ => None,
    }
}
