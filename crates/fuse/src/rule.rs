//! What a rule is, and what its right-hand side can ask and build.

use crate::language::{self, EGraph, Fact, Head, Term};
use egg::{ENodeOrVar, Id, MultiPattern, Pattern, PatternAst, Searcher, Subst, Var};
use qfuse_ir::{DType, Dim, Op, Sizes, Tensor, Type};

/// Gives the class that equals the match, or `None` where the rule does not hold.
type Rewrite = Box<dyn Fn(&mut Match) -> Option<Id>>;

pub(crate) struct Rule {
    pub name: &'static str,
    pub spellings: Vec<Spelling>,
    pub rewrite: Rewrite,
    pub mention: Mention,
}

/// One pattern, or several joined by ` & ` that must all match. The class of the first is the match's root.
pub(crate) struct Spelling {
    pub parts: Vec<PatternAst<Term>>,
    pub searcher: Box<dyn Searcher<Term, language::Facts>>,
}

impl Spelling {
    fn new(text: &str) -> Self {
        let parts: Vec<PatternAst<Term>> =
            text.split(" & ").map(|part| part.parse().expect("a pattern parses")).collect();
        let named = parts.iter().cloned().enumerate().map(|(index, part)| (Var::from_u32(index as u32), part));
        let searcher: Box<dyn Searcher<_, _>> = match &parts[..] {
            [only] => Box::new(Pattern::new(only.clone())),
            _ => Box::new(MultiPattern::new(named.collect())),
        };
        Self { parts, searcher }
    }
}

/// What the report says of a rule.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mention {
    Never,
    WhenUsed,
    /// Also where it matched and was not used.
    Always,
}

/// A rule with one or more spellings. A variable that a spelling lacks is absent in its matches.
pub(crate) fn rule(
    name: &'static str,
    spellings: impl IntoIterator<Item = impl AsRef<str>>,
    rewrite: impl Fn(&mut Match) -> Option<Id> + 'static,
) -> Rule {
    let spellings = spellings.into_iter().map(|text| Spelling::new(text.as_ref())).collect();
    Rule { name, spellings, rewrite: Box::new(rewrite), mention: Mention::WhenUsed }
}

impl Rule {
    pub fn mentioned(self, mention: Mention) -> Self {
        Self { mention, ..self }
    }
}

pub(crate) fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

/// A class, or the name of a variable that is bound to one.
pub(crate) trait Handle: Copy {
    fn id(self, of: &Match) -> Id;
}

impl Handle for Id {
    fn id(self, _: &Match) -> Id {
        self
    }
}

impl Handle for &str {
    fn id(self, of: &Match) -> Id {
        of.subst.get(self.parse().expect("a variable starts with ?")).copied().unwrap_or(of.absent)
    }
}

pub(crate) struct Match<'a> {
    egraph: &'a mut EGraph,
    subst: Subst,
    pub absent: Id,
    pub root: Id,
    /// The terms that this match built, in order. Some may have been there already.
    pub built: Vec<Term>,
    pub equalities: Vec<(Id, Id)>,
    /// Classes that it built, whose new terms pay only if all of them are chosen.
    pub together: Vec<Id>,
    /// Why the rule does not hold here, if a user could act on that.
    pub objection: Option<String>,
}

impl<'a> Match<'a> {
    pub fn new(egraph: &'a mut EGraph, root: Id, subst: Subst) -> Self {
        let absent = language::absent(egraph);
        Self { egraph, subst, absent, root, built: vec![], equalities: vec![], together: vec![], objection: None }
    }

    pub fn id(&self, of: impl Handle) -> Id {
        of.id(self)
    }

    fn fact(&self, of: impl Handle) -> &Fact {
        &self.egraph[of.id(self)].data
    }

    pub fn has(&self, of: impl Handle) -> bool {
        of.id(self) != self.absent
    }

    /// The operator that some attributes belong to.
    pub fn op(&self, of: impl Handle) -> Option<Op> {
        self.fact(of).op.clone()
    }

    pub fn ty(&self, of: impl Handle) -> Option<&Type> {
        self.fact(of).types.first()
    }

    pub fn dtype(&self, of: impl Handle) -> Option<DType> {
        Some(self.ty(of)?.dtype)
    }

    pub fn shape(&self, of: impl Handle) -> Option<&[Dim]> {
        self.ty(of)?.shape.as_deref()
    }

    pub fn rank(&self, of: impl Handle) -> Option<usize> {
        Some(self.shape(of)?.len())
    }

    /// The size of the last axis, if it is fixed.
    pub fn width(&self, of: impl Handle) -> Option<usize> {
        self.shape(of)?.last()?.size()
    }

    pub fn same_shape(&self, a: impl Handle, b: impl Handle) -> bool {
        self.ty(a).zip(self.ty(b)).is_some_and(|(a, b)| a.same_shape(b))
    }

    pub fn is_constant(&self, of: impl Handle) -> bool {
        self.fact(of).constant
    }

    /// Whether it has one element, or is absent.
    pub fn is_single(&self, of: impl Handle) -> bool {
        !self.has(of) || self.shape(of).is_some_and(|shape| shape.iter().all(|size| size.is(1)))
    }

    pub fn tensor(&self, of: impl Handle) -> Option<&Tensor> {
        self.fact(of).tensor()
    }

    /// The first element of a vector of fixed sizes.
    pub fn index(&self, of: impl Handle) -> Option<usize> {
        self.ty(of)?.elements.as_ref()?.first()?.size()
    }

    /// The value of a constant with one element.
    pub fn number(&self, of: impl Handle) -> Option<f32> {
        self.fact(of).tensor().filter(|tensor| tensor.count() == 1).map(|tensor| tensor.to_f64()[0] as f32)
    }

    pub fn number_or(&self, of: impl Handle, absent: f32) -> Option<f32> {
        if self.has(of) { self.number(of) } else { Some(absent) }
    }

    /// Whether it is a constant that exporters would write for `value`.
    pub fn is_near(&self, of: impl Handle, value: f32) -> bool {
        self.number(of).is_some_and(|number| (number - value).abs() <= 1e-6 * value.abs())
    }

    /// Like [`require`], with a reason for the report. There, a word such as `?mask` becomes the name of that value.
    pub fn demand(&mut self, holds: bool, otherwise: impl Into<String>) -> Option<()> {
        self.objection = self.objection.take().or_else(|| (!holds).then(|| otherwise.into()));
        require(holds)
    }

    pub fn bind(&mut self, variable: &str, to: Id) {
        self.subst.insert(variable.parse().expect("a variable starts with ?"), to);
    }

    /// Adds an operator, unless the operands do not fit it. Those left off at the end are absent.
    pub fn add(&mut self, op: Op, operands: &[impl Handle]) -> Option<Id> {
        let operands: Vec<Id> = operands.iter().map(|operand| operand.id(self)).collect();
        let (term, fact) = language::term(self.egraph, op, &operands)?;
        self.built.push(term.clone());
        Some(language::insert(self.egraph, term, fact))
    }

    /// Adds what a pattern spells out.
    pub fn build(&mut self, pattern: &str) -> Option<Id> {
        let mut ids: Vec<Id> = vec![];
        for node in pattern.parse::<PatternAst<Term>>().expect("a rule's result parses").iter() {
            let id = match node {
                ENodeOrVar::Var(variable) => self.subst.get(*variable).copied().unwrap_or(self.absent),
                ENodeOrVar::ENode(Term { head, children }) => {
                    let children: Vec<Id> = children.iter().map(|&child| ids[usize::from(child)]).collect();
                    match *head {
                        Head::Get(index) => self.results(children[0])[index],
                        Head::Apply(name) => match language::plain_op(self.egraph, name) {
                            Some(op) => self.add(op, &children)?,
                            None => self.add(self.op(children[0])?, &children[1..])?,
                        },
                        _ => self.absent,
                    }
                }
            };
            ids.push(id);
        }
        ids.pop()
    }

    pub fn results(&mut self, of: Id) -> Vec<Id> {
        language::results(self.egraph, of)
    }

    /// States that two classes are equal. This fails if their types differ, as when a constant's rank widens a result.
    pub fn equate(&mut self, a: Id, b: Id) -> Option<()> {
        let forms = |id: Id| self.fact(id).types.iter().map(|ty| (ty.dtype, &ty.shape));
        require(forms(a).eq(forms(b)))?;
        self.equalities.push((a, b));
        Some(())
    }

    pub fn constant(&mut self, tensor: Tensor) -> Option<Id> {
        self.add(Op::Constant(tensor), &[] as &[Id])
    }

    pub fn scalar(&mut self, value: f32) -> Option<Id> {
        self.constant(Tensor::scalar(value))
    }

    /// Binds a variable to an f32 scalar.
    pub fn bind_number(&mut self, variable: &str, value: f32) -> Option<()> {
        let number = self.scalar(value)?;
        self.bind(variable, number);
        Some(())
    }

    pub fn sizes(&mut self, sizes: &[Dim]) -> Option<Id> {
        require(sizes.iter().all(Dim::is_known))?;
        let op = match sizes.iter().map(Dim::fixed).collect::<Option<Vec<i64>>>() {
            Some(fixed) => Op::Constant(Tensor::vector(fixed)),
            None => Op::Sizes(Sizes { dtype: DType::I64, scalar: false, elements: sizes.to_vec() }),
        };
        self.add(op, &[] as &[Id])
    }

    /// Reshapes or expands, unless the value has that shape already or is absent.
    pub fn shaped(&mut self, op: Op, of: impl Handle, shape: &[Dim]) -> Option<Id> {
        if !self.has(of) || self.ty(of)?.known_shape().is_some_and(|own| own[..] == *shape) {
            return Some(self.id(of));
        }
        let operands = [self.id(of), self.sizes(shape)?];
        self.add(op, &operands)
    }

    /// A value that is the same in every row, as a vector with one element for each of `width` columns.
    pub fn row(&mut self, of: impl Handle, width: usize) -> Option<Id> {
        if !self.has(of) {
            return Some(self.absent);
        }
        let (last, leading) = self.shape(of)?.split_last().unwrap_or((&Dim::Fixed(1), &[]));
        require(leading.iter().all(|size| size.is(1)) && (last.is(1) || last.size() == Some(width)))?;
        let flat = self.shaped(Op::Reshape, of, std::slice::from_ref(&last.clone()))?;
        self.shaped(Op::Expand, flat, &[width.into()])
    }
}
