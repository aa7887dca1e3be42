//! Element-wise formulas written with Rust's operators, so that an expansion reads like its definition.

use anyhow::{Context, Result};
use qfuse_ir::{Binary, Builder, DType, Op, Unary, Value};
use std::{ops, rc::Rc};

/// A part that is used twice is built once, because the builder shares equal nodes.
#[derive(Clone)]
pub(crate) enum Term {
    Value(Value),
    /// Takes the element type of the operand beside it.
    Number(f64),
    Apply(Rc<Op>, Rc<[Term]>),
}

pub(crate) fn term(x: impl Into<Term>) -> Term {
    x.into()
}

impl From<Value> for Term {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<&Term> for Term {
    fn from(term: &Term) -> Self {
        term.clone()
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl From<$number> for Term {
            fn from(number: $number) -> Self {
                Self::Number(number.into())
            }
        }
    )*};
}

numbers!(i32, f32, f64);

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<T: Into<Term>> ops::$trait<T> for Term {
            type Output = Term;

            fn $method(self, other: T) -> Term {
                self.binary(Binary::$op, other)
            }
        }

        impl<T: Into<Term>> ops::$trait<T> for &Term {
            type Output = Term;

            fn $method(self, other: T) -> Term {
                self.binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);

macro_rules! methods {
    (unary: $($unary:ident $unary_op:ident),*; binary: $($binary:ident $binary_op:ident),*) => {
        $(pub fn $unary(&self) -> Self {
            self.unary(Unary::$unary_op)
        })*
        $(pub fn $binary(&self, other: impl Into<Self>) -> Self {
            self.binary(Binary::$binary_op, other)
        })*
    };
}

impl Term {
    methods!(
        unary: abs Abs, exp Exp, log Log, negated Neg, inverted Not, sqrt Sqrt;
        binary: equals Equal, below Less, at_most LessOrEqual, max Max, min Min
    );

    pub fn unary(&self, op: Unary) -> Self {
        Self::Apply(Op::Unary(op).into(), [self.clone()].into())
    }

    pub fn binary(&self, op: Binary, other: impl Into<Self>) -> Self {
        Self::Apply(Op::Binary(op).into(), [self.clone(), other.into()].into())
    }

    pub fn above(&self, other: impl Into<Self>) -> Self {
        other.into().below(self)
    }

    pub fn cast(&self, to: DType) -> Self {
        Self::Apply(Op::Cast(to).into(), [self.clone()].into())
    }

    /// `then` where this condition holds.
    pub fn select(&self, then: impl Into<Self>, otherwise: impl Into<Self>) -> Self {
        Self::Apply(Op::Where.into(), [self.clone(), then.into(), otherwise.into()].into())
    }

    /// What truncating division of integers leaves.
    pub fn remainder(&self, divisor: &Self) -> Self {
        self - self / divisor * divisor
    }

    /// `log(1 + x)`. The quotient undoes the rounding of the sum.
    pub fn log1p(&self) -> Self {
        let sum = self + 1;
        let (kept, log) = (&sum - 1, sum.log());
        kept.equals(0).select(self, kept.equals(self).select(&log, &log * (self / &kept)))
    }

    /// `exp(x) - 1`. Near zero, the quotient undoes the rounding of the power.
    pub fn expm1(&self) -> Self {
        let power = self.exp();
        let plain = &power - 1;
        plain.equals(0).select(self, self.abs().below(1).select(&plain * (self / power.log()), &plain))
    }

    pub fn build(&self, builder: &mut Builder) -> Result<Value> {
        self.build_as(builder, None)
    }

    fn build_as(&self, builder: &mut Builder, dtype: Option<DType>) -> Result<Value> {
        match self {
            Self::Value(value) => Ok(*value),
            Self::Number(number) => builder.scalar(dtype.context("a number has no element type")?, *number),
            Self::Apply(op, terms) => {
                let mut built = |term: &Self| (!matches!(term, Self::Number(_))).then(|| term.build(builder));
                let values = terms.iter().map(|term| built(term).transpose()).collect::<Result<Vec<_>>>()?;
                // The last, because the first operand of a selection is its condition.
                let dtype = values.iter().flatten().last().map(|&value| builder[value].dtype);
                let operands = terms.iter().zip(values);
                let operands = operands.map(|(term, value)| value.map_or_else(|| term.build_as(builder, dtype), Ok));
                let operands = operands.collect::<Result<Vec<_>>>()?;
                builder.apply(Op::clone(op), &operands)
            }
        }
    }
}
