//! Turns a saturated e-graph into the extractor's problem, and its solution back into a graph.

use super::Stage;
use crate::extract::{Choice, Problem};
use crate::language::{Head, Term, decode};
use crate::misses::Extracted;
use anyhow::{Context, Result};
use egg::{Id, Language};
use indexmap::IndexMap;
use itertools::Itertools;
use qfuse_ir::{Builder, Engine, Graph, Miss, Op, Values};
use std::collections::HashMap;

impl Stage {
    fn problem(&self, numbers: &HashMap<Id, usize>, outputs: &[Id]) -> Problem {
        let number = |id: Id| numbers[&self.egraph.find(id)];
        let mut groups: IndexMap<usize, Vec<(usize, usize)>> = IndexMap::new();
        let mut classes = vec![];
        for (index, class) in self.egraph.classes().enumerate() {
            let choice = |(position, term): (usize, &Term)| {
                // A result is as old as its tuple's oldest operator.
                let age = |term: &Term| self.origins.get_index_of(term);
                let age = match term.head {
                    Head::Get(_) => {
                        groups.entry(number(term.children[0])).or_default().push((index, position));
                        self.egraph[term.children[0]].iter().filter_map(age).min()
                    }
                    _ => age(term),
                };
                let children = term.children.iter().map(|&child| number(child)).collect();
                Choice { cost: crate::cost::of(&self.egraph, &class.data, term), children, age: age.unwrap_or(0) }
            };
            classes.push(class.iter().enumerate().map(choice).collect());
        }
        let place = |term: &Term| {
            let term = term.clone().map_children(|child| self.egraph.find(child));
            let class = self.egraph.lookup(term.clone())?;
            Some((number(class), self.egraph[class].iter().position(|own| *own == term)?))
        };
        let together = self.together.iter().map(|terms| terms.iter().filter_map(place).collect());
        Problem {
            classes,
            groups: groups.into_values().chain(together).collect(),
            roots: outputs.iter().map(|&id| number(id)).collect(),
        }
    }

    pub(super) fn extract(&self, graph: &Graph, outputs: &[Id], engine: &dyn Engine) -> Result<(Graph, Vec<Miss>)> {
        let classes: Vec<_> = self.egraph.classes().collect();
        let numbers = classes.iter().enumerate().map(|(number, class)| (class.id, number)).collect();
        let problem = self.problem(&numbers, outputs);
        let mut builder = Builder::new(engine);
        for (_, port) in graph.inputs() {
            builder.add(Op::Input(port.clone()), &[])?;
        }
        let mut values = vec![Values::new(); classes.len()];
        for (class, choice) in problem.solve() {
            let term = &classes[class].nodes[choice];
            let of = |id: &Id| &values[numbers[&self.egraph.find(*id)]];
            values[class] = match (term.head, decode(&self.egraph, term)) {
                (Head::Get(index), _) => of(&term.children[0])[index..=index].into(),
                (_, None) => continue,
                (_, Some((op, operands))) => {
                    builder.origin = self.origins[term].clone();
                    let operands: Vec<_> = operands.iter().map(|id| of(id).first().copied()).collect();
                    builder.add(op.clone(), &operands).with_context(|| builder.origin.describe(op))?
                }
            };
        }
        let named = graph.outputs.iter().zip(&problem.roots).map(|((name, _), &root)| (name.clone(), values[root][0]));
        let outputs = named.collect_vec();
        let value = |id: Id| values[numbers[&self.egraph.find(id)]].first().copied();
        let misses = self.attempts.unused_in(&Extracted { graph: &builder, outputs: &outputs, value: &value });
        Ok((builder.finish(outputs), misses))
    }
}
