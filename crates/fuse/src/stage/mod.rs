//! One stage: load a graph, saturate, extract, and write the result as a graph.

mod write;

use crate::language::{self, EGraph, Term, decode};
use crate::misses::{self, Attempt, Attempts};
use crate::rule::{Match, Mention, Rule, Spelling};
use anyhow::{Context, Result};
use egg::{ENodeOrVar, Id, Language, Subst};
use indexmap::IndexMap;
use itertools::Itertools;
use qfuse_ir::{Engine, Graph, Miss, Origin, Value};
use std::collections::HashSet;

/// The rules terminate, and real models stop growing at a few terms a node. This only bounds hostile graphs,
/// and counts terms, not time, so that the result never depends on the machine.
const MOST_TERMS_PER_NODE: usize = 200;
const MOST_TERMS_BESIDES: usize = 20_000;

struct Stage {
    egraph: EGraph,
    /// Where each operator came from, oldest first.
    origins: IndexMap<Term, Origin>,
    attempts: Attempts,
    /// Terms that the extractor tries all at once.
    together: Vec<Vec<Term>>,
}

pub(crate) fn run(graph: &Graph, rules: &[Rule], engine: &dyn Engine) -> Result<(Graph, Vec<Miss>)> {
    let mut stage =
        Stage { egraph: EGraph::default(), origins: IndexMap::new(), attempts: Attempts::default(), together: vec![] };
    let outputs = stage.load(graph)?;
    let saturated = stage.saturate(rules, MOST_TERMS_PER_NODE * graph.nodes().len() + MOST_TERMS_BESIDES);
    let (fused, mut misses) = stage.extract(graph, &outputs, engine)?;
    if !saturated {
        misses.push(misses::miss(crate::ANY_RULE, &Origin::default(), "the search reached its size limit".into()));
    }
    Ok((fused, misses))
}

impl Stage {
    /// Gives the classes of the outputs.
    fn load(&mut self, graph: &Graph) -> Result<Vec<Id>> {
        let (absent, mut classes) = (language::absent(&mut self.egraph), Vec::<Vec<Id>>::new());
        for node in graph.nodes() {
            let class =
                |operand: Option<Value>| operand.map_or(absent, |value| classes[value.node.index()][value.result]);
            let operands: Vec<Id> = graph.operands(node).into_iter().map(class).collect();
            let (term, mut fact) = language::term(&mut self.egraph, graph[node].op.clone(), &operands)
                .with_context(|| format!("{} does not verify", graph[node].origin.describe(&graph[node].op)))?;
            fact.types.clone_from(&graph[node].types);
            self.origins.entry(term.clone()).or_default().absorb(&graph[node].origin);
            let id = language::insert(&mut self.egraph, term, fact);
            classes.push(language::results(&mut self.egraph, id));
        }
        self.egraph.rebuild();
        Ok(graph.outputs.iter().map(|(_, value)| classes[value.node.index()][value.result]).collect())
    }

    /// Applies every rule to every match until nothing changes. Gives false if it had to stop before.
    fn saturate(&mut self, rules: &[Rule], most_terms: usize) -> bool {
        let mut tried = HashSet::new();
        loop {
            let mut matches = vec![];
            for (rule, pattern) in
                rules.iter().flat_map(|rule| rule.spellings.iter().map(move |pattern| (rule, pattern)))
            {
                let is_present = |node: &ENodeOrVar<Term>| match node {
                    ENodeOrVar::ENode(term) => {
                        self.egraph.classes_for_op(&term.head).is_some_and(|classes| classes.len() > 0)
                    }
                    ENodeOrVar::Var(_) => true,
                };
                if !pattern.parts.iter().flatten().all(is_present) {
                    continue;
                }
                for found in pattern.searcher.search(&self.egraph) {
                    let is_new =
                        |subst: &Subst| tried.insert((std::ptr::from_ref(pattern), found.eclass, subst.clone()));
                    matches.extend(
                        found.substs.into_iter().filter(is_new).map(|subst| (rule, pattern, found.eclass, subst)),
                    );
                }
            }
            if matches.is_empty() {
                return true;
            }
            // Unions wait for the end of the round, so that the terms in `origins` stay canonical during it.
            let mut equalities = vec![];
            for (rule, pattern, root, subst) in matches {
                if self.origins.len() <= most_terms {
                    equalities.extend(self.apply(rule, pattern, root, subst));
                }
            }
            equalities.into_iter().for_each(|(a, b)| _ = self.egraph.union(a, b));
            self.egraph.rebuild();
            for (term, origin) in std::mem::take(&mut self.origins) {
                self.origins.entry(term.map_children(|child| self.egraph.find(child))).or_insert(origin);
            }
            if self.origins.len() > most_terms {
                return false;
            }
        }
    }

    /// The operators that a match is made of.
    fn matched(&self, pattern: &Spelling, subst: &Subst) -> Vec<(Term, Origin)> {
        let (mut ids, mut matched) = (Vec::<Id>::new(), vec![]);
        for (position, node) in pattern.parts.iter().flat_map(|part| part.iter().enumerate()) {
            ids.truncate(position);
            ids.push(match node {
                ENodeOrVar::Var(variable) => subst[*variable],
                ENodeOrVar::ENode(term) => {
                    let term = term.clone().map_children(|child| ids[usize::from(child)]);
                    matched.extend(self.origins.get(&term).map(|origin| (term.clone(), origin.clone())));
                    self.egraph.lookup(term).expect("a match is in the e-graph")
                }
            });
        }
        matched
    }

    /// A guard's objection, with the name or the number of each variable in its place.
    fn with_names(&self, objection: &str, subst: &Subst) -> String {
        let name = |word: &str| {
            let class = &self.egraph[*subst.get(word.parse().ok()?)?];
            if let Some(tensor) = class.data.tensor() {
                return Some(if tensor.count() == 1 { tensor.to_f64()[0].to_string() } else { format!("{tensor:?}") });
            }
            class.iter().find_map(|term| Some(misses::called(decode(&self.egraph, term)?.0, self.origins.get(term)?)))
        };
        objection.split(' ').map(|word| name(word).unwrap_or(word.into())).join(" ")
    }

    fn apply(&mut self, rule: &Rule, pattern: &Spelling, root: Id, subst: Subst) -> Vec<(Id, Id)> {
        let mut found = Match::new(&mut self.egraph, root, subst.clone());
        let holds = (rule.rewrite)(&mut found).and_then(|result| found.equate(root, result)).is_some();
        let Match { built, equalities, together, objection, .. } = found;
        let is_fresh = |term: &&Term| self.origins.entry((*term).clone()).or_default().nodes.is_empty();
        let fresh: Vec<&Term> = built.iter().filter(is_fresh).collect();
        if !holds && objection.is_none() {
            return vec![];
        }
        let matched = self.matched(pattern, &subst);
        if rule.mention == Mention::Always {
            let objection = objection.filter(|_| !holds).map(|objection| self.with_names(&objection, &subst));
            let mut origin = Origin::default();
            matched.iter().for_each(|(_, part)| origin.absorb(part));
            let classes = matched.iter().filter_map(|(term, _)| self.egraph.lookup(term.clone()));
            let inner = classes.filter(|&class| class != self.egraph.find(root)).collect();
            self.attempts.record(rule.name, root, Attempt { origin, inner, objection });
        }
        if !holds {
            return vec![];
        }
        if together.len() > 1 {
            let is_member =
                |term: &&&Term| self.egraph.lookup((**term).clone()).is_some_and(|id| together.contains(&id));
            self.together.push(fresh.iter().filter(is_member).map(|&term| term.clone()).collect());
        }
        // A matched operator's nodes go to the new operator of the same name, or else to the outermost new kernel.
        let is_new_kernel = |term: &&Term| {
            decode(&self.egraph, term).is_some_and(|(op, _)| op.is_kernel())
                && matched.iter().all(|(old, _)| old != *term)
        };
        let heirs: Vec<&Term> = built.iter().rev().filter(is_new_kernel).collect();
        for (old, mut origin) in matched {
            origin.rules.extend((rule.mention != Mention::Never).then(|| rule.name.into()));
            let class = |term: &Term| self.egraph.lookup(term.clone());
            let is_equal = |heir: &&&Term| class(&old).zip(class(heir)).is_some_and(|pair| equalities.contains(&pair));
            let mut namesakes = heirs.iter().filter(|heir| heir.head == old.head);
            let heir = namesakes.clone().find(is_equal).or(namesakes.next()).or(heirs.first());
            if let Some(heir) = heir.filter(|heir| fresh.contains(heir)) {
                self.origins[*heir].absorb(&origin);
            }
        }
        equalities
    }
}
