//! Symbolic sizes: polynomials with integer coefficients over sizes that only a call knows.

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, ops, sync::Arc};

/// Larger polynomials become [`Dim::Unknown`]. Real models need two or three terms.
const MOST_ATOMS: usize = 64;
/// So do those that nest deeper, which a `.qf` could not hold. Each strided layer adds a level.
const MOST_DEPTH: usize = 20;

/// `==` compares the written form. Use [`Dim::same`] to ask whether two sizes are equal in every call.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Dim {
    Fixed(i64),
    /// Sorted terms, each a sorted product of atoms with its coefficient.
    Symbolic(#[serde(deserialize_with = "in_normal_form")] Arc<Polynomial>),
    /// Known only once the node that gives it has its operands.
    Unknown,
}

/// A quantity that is never negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Atom {
    Symbol(Arc<str>),
    Min(Dim, Dim),
    /// Rounded down, and 0 for a negative dividend.
    Quotient(Dim, i64),
    /// Whichever of these is not 1.
    Broadcast(BTreeSet<Dim>),
}

type Polynomial = Vec<(Vec<Atom>, i64)>;
type Terms = BTreeMap<Vec<Atom>, i64>;

/// All reasoning about sizes counts on their one written form, so a file gets no other in.
fn in_normal_form<'de, D: Deserializer<'de>>(stored: D) -> Result<Arc<Polynomial>, D::Error> {
    let terms = Arc::<Polynomial>::deserialize(stored)?;
    let is_sound = |atom: &Atom| !matches!(atom, Atom::Quotient(_, ..=0)) && atom.parts().all(Dim::is_known);
    let is_normal = terms.iter().all(|(atoms, _)| atoms.is_sorted() && atoms.iter().all(is_sound))
        && Dim::from_terms(terms.iter().cloned().map(Some)) == Dim::Symbolic(terms.clone());
    if is_normal { Ok(terms) } else { Err(Error::custom("a size is not in normal form")) }
}

impl Atom {
    fn parts(&self) -> impl Iterator<Item = &Dim> {
        let (first, second, set) = match self {
            Self::Symbol(_) => (None, None, None),
            Self::Quotient(dividend, _) => (Some(dividend), None, None),
            Self::Min(a, b) => (Some(a), Some(b), None),
            Self::Broadcast(sizes) => (None, None, Some(sizes)),
        };
        first.into_iter().chain(second).chain(set.into_iter().flatten())
    }
}

impl Dim {
    pub fn symbol(name: &str) -> Self {
        Self::atom(Atom::Symbol(name.into()))
    }

    fn atom(atom: Atom) -> Self {
        Self::from_terms([Some((vec![atom], 1))])
    }

    fn terms(&self) -> Option<Terms> {
        match self {
            Self::Fixed(value) => Some([(vec![], *value)].into()),
            Self::Symbolic(terms) => Some(terms.iter().cloned().collect()),
            Self::Unknown => None,
        }
    }

    /// Sums terms. A `None` stands for an overflow.
    fn from_terms(terms: impl IntoIterator<Item = Option<(Vec<Atom>, i64)>>) -> Self {
        let mut sum = Terms::new();
        for term in terms {
            let Some((atoms, coefficient)) = term else { return Self::Unknown };
            let total = sum.entry(atoms).or_default();
            let Some(added) = total.checked_add(coefficient) else { return Self::Unknown };
            *total = added;
        }
        sum.retain(|_, coefficient| *coefficient != 0);
        if sum.keys().all(Vec::is_empty) {
            return Self::Fixed(sum.values().sum());
        }
        Some(Self::Symbolic(Arc::new(sum.into_iter().collect())))
            .filter(|dim| dim.atom_count() <= MOST_ATOMS && dim.depth() <= MOST_DEPTH)
            .unwrap_or(Self::Unknown)
    }

    fn atoms(&self) -> impl Iterator<Item = &Atom> {
        let terms = if let Self::Symbolic(terms) = self { &terms[..] } else { &[] };
        terms.iter().flat_map(|(atoms, _)| atoms)
    }

    fn atom_count(&self) -> usize {
        self.atoms().map(|atom| 1 + atom.parts().map(Self::atom_count).sum::<usize>()).sum()
    }

    fn depth(&self) -> usize {
        self.atoms().flat_map(Atom::parts).map(|part| 1 + part.depth()).max().unwrap_or(0)
    }

    fn as_atom(&self) -> Option<&Atom> {
        match self {
            Self::Symbolic(terms) => match &terms[..] {
                [(atoms, 1)] if atoms.len() == 1 => atoms.first(),
                _ => None,
            },
            _ => None,
        }
    }

    pub fn as_symbol(&self) -> Option<&Arc<str>> {
        match self.as_atom()? {
            Atom::Symbol(name) => Some(name),
            _ => None,
        }
    }

    #[inline]
    pub fn fixed(&self) -> Option<i64> {
        if let Self::Fixed(value) = self { Some(*value) } else { None }
    }

    /// The size, if it is fixed and not negative.
    #[inline]
    pub fn size(&self) -> Option<usize> {
        self.fixed()?.try_into().ok()
    }

    #[inline]
    pub fn is(&self, value: i64) -> bool {
        self.fixed() == Some(value)
    }

    pub fn is_known(&self) -> bool {
        *self != Self::Unknown
    }

    pub fn same(&self, other: &Self) -> bool {
        self.is_known() && self == other
    }

    /// Whether the two differ in every call.
    pub fn differs(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Fixed(a), Self::Fixed(b)) => a != b,
            _ => self.exceeds(other) || other.exceeds(self),
        }
    }

    fn exceeds(&self, other: &Self) -> bool {
        (&(self - other) - &Self::Fixed(1)).never_negative()
    }

    pub fn never_negative(&self) -> bool {
        match self {
            Self::Fixed(value) => *value >= 0,
            Self::Symbolic(terms) => terms.iter().all(|(_, coefficient)| *coefficient >= 0),
            Self::Unknown => false,
        }
    }

    /// The smaller of two values that the caller knows are never negative.
    pub fn smaller(&self, other: &Self) -> Self {
        if (other - self).never_negative() {
            self.clone()
        } else if (self - other).never_negative() {
            other.clone()
        } else if self.is(0) || other.is(0) {
            Self::Fixed(0)
        } else if self.is_known() && other.is_known() {
            Self::atom(Atom::Min(self.min(other).clone(), self.max(other).clone()))
        } else {
            Self::Unknown
        }
    }

    /// The size after broadcasting, given that it succeeds. `None` if it never can.
    pub fn broadcast(&self, other: &Self) -> Option<Self> {
        // A position table cut to the length: the two broadcast only when the cut changed nothing.
        let is_cut_of = |cut: &Self, whole: &Self| matches!(cut.as_atom(), Some(Atom::Min(Self::Fixed(2..), inner)) if inner == whole);
        Some(match (self, other) {
            (a, b) if a == b => a.clone(),
            (Self::Fixed(1), size) | (size, Self::Fixed(1)) => size.clone(),
            (Self::Fixed(_), Self::Fixed(_)) => return None,
            (size @ Self::Fixed(_), _) | (_, size @ Self::Fixed(_)) => size.clone(),
            (Self::Unknown, _) | (_, Self::Unknown) => Self::Unknown,
            (cut, whole) | (whole, cut) if is_cut_of(cut, whole) => whole.clone(),
            _ => {
                let members = |size: &Self| match size.as_atom() {
                    Some(Atom::Broadcast(sizes)) => sizes.clone(),
                    _ => [size.clone()].into(),
                };
                Self::atom(Atom::Broadcast(&members(self) | &members(other)))
            }
        })
    }

    /// The quotient, where the division is exact in every call.
    pub fn divided_by(&self, divisor: &Self) -> Option<Self> {
        if let (Self::Fixed(a), Self::Fixed(b)) = (self, divisor) {
            return (a.checked_rem(*b)? == 0).then(|| Self::Fixed(a / b));
        }
        // Long division, with terms ordered by degree.
        let leading = |dim: &Self| dim.terms()?.into_iter().max_by_key(|(atoms, _)| (atoms.len(), atoms.clone()));
        let (factors, coefficient) = leading(divisor)?;
        let (mut rest, mut quotient) = (self.clone(), Self::Fixed(0));
        for _ in 0..MOST_ATOMS {
            if rest.is(0) {
                return Some(quotient);
            }
            let (mut atoms, multiple) = leading(&rest)?;
            for factor in &factors {
                atoms.remove(atoms.iter().position(|atom| atom == factor)?);
            }
            let term =
                Self::from_terms([Some((atoms, Self::Fixed(multiple).divided_by(&coefficient.into())?.fixed()?))]);
            (rest, quotient) = (&rest - &(&term * divisor), &quotient + &term);
        }
        None
    }

    /// The quotient by a positive number, rounded down, of a value that the caller knows is never negative.
    pub fn quotient(&self, divisor: i64) -> Self {
        match (self, self.divided_by(&divisor.into())) {
            (Self::Fixed(value), _) => Self::Fixed(value / divisor),
            (Self::Unknown, _) => Self::Unknown,
            (_, Some(exact)) if exact.never_negative() => exact,
            _ => Self::atom(Atom::Quotient(self.clone(), divisor)),
        }
    }

    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Self>) -> Self {
        dims.into_iter().fold(Self::Fixed(1), |product, dim| &product * dim)
    }

    /// The value in a call whose input sizes `symbols` gives.
    pub fn evaluate(&self, symbols: &impl Fn(&str) -> Option<i64>) -> Option<i64> {
        let Self::Symbolic(terms) = self else { return self.fixed() };
        let value = |atom: &Atom| match atom {
            Atom::Symbol(name) => symbols(name),
            Atom::Quotient(dividend, divisor) => dividend.evaluate(symbols)?.max(0).checked_div(*divisor),
            Atom::Min(a, b) => Some(a.evaluate(symbols)?.min(b.evaluate(symbols)?)),
            Atom::Broadcast(sizes) => {
                sizes.iter().try_fold(1, |size, next| if size == 1 { next.evaluate(symbols) } else { Some(size) })
            }
        };
        terms.iter().try_fold(0i64, |sum, (atoms, coefficient)| {
            sum.checked_add(atoms.iter().try_fold(*coefficient, |product, atom| product.checked_mul(value(atom)?))?)
        })
    }
}

impl From<i64> for Dim {
    #[inline]
    fn from(value: i64) -> Self {
        Self::Fixed(value)
    }
}

impl From<usize> for Dim {
    #[inline]
    fn from(size: usize) -> Self {
        size.try_into().map_or(Self::Unknown, Self::Fixed)
    }
}

impl ops::Add for &Dim {
    type Output = Dim;

    fn add(self, other: Self) -> Dim {
        if let (Dim::Fixed(a), Dim::Fixed(b)) = (self, other) {
            return a.checked_add(*b).map_or(Dim::Unknown, Dim::Fixed);
        }
        self.terms().zip(other.terms()).map_or(Dim::Unknown, |(a, b)| Dim::from_terms(a.into_iter().chain(b).map(Some)))
    }
}

impl ops::Sub for &Dim {
    type Output = Dim;

    fn sub(self, other: Self) -> Dim {
        self + &(other * &Dim::Fixed(-1))
    }
}

impl ops::Mul for &Dim {
    type Output = Dim;

    fn mul(self, other: Self) -> Dim {
        if let (Dim::Fixed(a), Dim::Fixed(b)) = (self, other) {
            return a.checked_mul(*b).map_or(Dim::Unknown, Dim::Fixed);
        }
        let Some((a, b)) = self.terms().zip(other.terms()) else { return Dim::Unknown };
        Dim::from_terms(
            a.iter()
                .cartesian_product(&b)
                .map(|((left, a), (right, b))| Some((left.iter().merge(right).cloned().collect(), a.checked_mul(*b)?))),
        )
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |atom: &Atom| match atom {
            Atom::Symbol(name) => name.to_string(),
            Atom::Quotient(dividend, divisor) => format!("({dividend})/{divisor}"),
            Atom::Min(a, b) => format!("min({a},{b})"),
            Atom::Broadcast(sizes) => format!("({})", sizes.iter().join("|")),
        };
        match self {
            Self::Fixed(value) => write!(f, "{value}"),
            Self::Unknown => f.write_str("?"),
            Self::Symbolic(terms) => {
                let terms = terms.iter().rev().map(|(atoms, coefficient)| {
                    let number = (*coefficient != 1 || atoms.is_empty()).then(|| coefficient.to_string());
                    number.into_iter().chain(atoms.iter().map(show)).join("*")
                });
                write!(f, "{}", terms.format("+"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn division_is_exact_or_refused() {
        let (batch, past, new) = (Dim::symbol("batch"), Dim::symbol("past"), Dim::symbol("new"));
        let total = &past + &new;
        let size = Dim::product([&batch, &total, &384i64.into()]);
        assert_eq!(size.divided_by(&(&total * &32i64.into())), Some(&batch * &12i64.into()));
        assert_eq!(size.divided_by(&past), None);
        assert_eq!(size.divided_by(&5i64.into()), None);
        assert_eq!(size.divided_by(&0i64.into()), None);
    }

    #[test]
    fn symbols_differ_only_where_that_is_certain() {
        let length = Dim::symbol("length");
        assert!(length.differs(&Dim::Fixed(-1)) && length.differs(&(&length + &Dim::Fixed(1))));
        assert!(!length.differs(&Dim::Fixed(0)) && !length.differs(&Dim::symbol("other")));
        assert!(!Dim::Unknown.same(&Dim::Unknown) && !Dim::Unknown.differs(&length));
    }

    #[test]
    fn broadcasting_evaluates_to_the_size_that_is_not_one() {
        let (a, b) = (Dim::symbol("a"), Dim::symbol("b"));
        let both = a.broadcast(&b).unwrap();
        assert_eq!(both.broadcast(&b), Some(both.clone()));
        assert_eq!(both.evaluate(&|name| Some(if name == "a" { 1 } else { 7 })), Some(7));
        assert_eq!(a.smaller(&Dim::Fixed(512)).broadcast(&a), Some(a.clone()));
        assert_ne!(a.smaller(&Dim::Fixed(1)).broadcast(&b), Some(b));
    }

    #[test]
    fn every_size_that_can_be_made_can_be_stored_and_no_other() {
        let halved = std::iter::successors(Some(Dim::symbol("a")), |size| Some((size + &Dim::Fixed(1)).quotient(2)));
        let known = halved.take(100).take_while(Dim::is_known).collect_vec();
        assert_eq!(known.len(), MOST_DEPTH + 1);
        assert_eq!(serde_json::from_str::<Vec<Dim>>(&serde_json::to_string(&known).unwrap()).unwrap(), known);
        let [a, b] = ["a", "b"].map(|name| format!(r#"{{"symbol":"{name}"}}"#));
        for (terms, is_read) in [
            (format!("[[[{a},{b}],1]]"), true),
            (format!("[[[{b},{a}],1]]"), false),
            (format!("[[[{a}],0]]"), false),
            (format!(r#"[[[{{"quotient":[[[[{a}],1]],0]}}],1]]"#), false),
            ("[]".into(), false),
        ] {
            assert_eq!(serde_json::from_str::<Dim>(&terms).is_ok(), is_read, "{terms}");
        }
    }

    #[test]
    fn overflow_is_unknown() {
        assert_eq!(&Dim::Fixed(i64::MAX) * &(&Dim::symbol("a") * &Dim::Fixed(2)), Dim::Unknown);
    }
}
