//! Fusion by equality saturation.
//!
//! The rules run in stages. Each stage loads the graph into an e-graph, applies its rules until nothing changes and
//! extracts the cheapest graph. Extracting in between keeps independent choices from multiplying.

mod cost;
mod dead_rows;
mod extract;
mod language;
mod leftovers;
mod misses;
mod required;
mod rule;
mod rules;
mod stage;

pub use required::Fusion;

use anyhow::{Result, bail};
use itertools::Itertools;
use qfuse_ir::{Builder, DEAD_ROWS, Engine, Graph, Miss};
use rule::Rule;

/// Stands for the rule in a miss that may concern all of them.
const ANY_RULE: &str = "any";

/// The name of every rule.
pub fn rule_names() -> Vec<&'static str> {
    rules::recognising()
        .into_iter()
        .chain(rules::finishing())
        .flatten()
        .map(|rule| rule.name)
        .chain([DEAD_ROWS])
        .sorted()
        .dedup()
        .collect()
}

/// Runs the rules, and remembers what they could not fuse.
pub struct Fuser<'a> {
    engine: &'a dyn Engine,
    disabled: &'a [String],
    misses: Vec<Miss>,
}

impl<'a> Fuser<'a> {
    pub fn new(engine: &'a dyn Engine, disabled: &'a [String]) -> Result<Self> {
        if let Some(unknown) = disabled.iter().find(|name| !rule_names().contains(&name.as_str())) {
            bail!("there is no rule '{unknown}'; the rules are {}", rule_names().join(", "));
        }
        Ok(Self { engine, disabled, misses: vec![] })
    }

    /// Finds the norms, attentions and linear layers, which the quantizer needs to see.
    pub fn recognise(&mut self, graph: &Graph) -> Result<Graph> {
        let graph =
            rules::recognising().into_iter().try_fold(graph.clone(), |graph, rules| self.stage(&graph, rules))?;
        self.misses.extend(leftovers::find(&graph, &self.misses, self.disabled));
        Ok(graph)
    }

    /// Fuses quantizers into what feeds them, chains what is left of element-wise work, and drops dead rows.
    pub fn finish(&mut self, graph: &Graph) -> Result<Graph> {
        let graph = rules::finishing().into_iter().try_fold(graph.clone(), |graph, rules| self.stage(&graph, rules))?;
        if self.disabled.iter().any(|name| name == DEAD_ROWS) {
            Ok(graph)
        } else {
            dead_rows::eliminate(&graph, self.engine)
        }
    }

    pub fn misses(&self) -> &[Miss] {
        &self.misses
    }

    fn stage(&mut self, graph: &Graph, mut rules: Vec<Rule>) -> Result<Graph> {
        rules.retain(|rule| self.disabled.iter().all(|name| name != rule.name));
        self.run(graph, &rules)
    }

    fn run(&mut self, graph: &Graph, rules: &[Rule]) -> Result<Graph> {
        let graph = Builder::new(self.engine).rebuild(graph, |builder, node, operands| {
            builder.add(graph[node].op.map_graphs(|body| self.run(body, rules))?, operands)
        })?;
        let (fused, misses) = stage::run(&graph, rules, self.engine)?;
        self.misses.extend(misses);
        Ok(fused)
    }
}
