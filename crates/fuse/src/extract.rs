//! Picks one term for each class so that the graph is cheap, counting a shared value once.
//!
//! It starts from the oldest terms, which are the graph as it was loaded. Then it switches one class at a time, or all
//! results of one tuple together, and keeps a switch if reference counts show that the total fell.

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use std::collections::HashSet;

/// How many levels of the classes that a switch brings to life are chosen again before it is judged.
const LOOK_AHEAD: usize = 1;
/// Real graphs settle in three or four.
const MOST_PASSES: usize = 32;

pub(crate) struct Choice {
    pub cost: u64,
    pub children: Vec<usize>,
    /// The oldest choices of all classes must make no cycle.
    pub age: usize,
}

pub(crate) struct Problem {
    pub classes: Vec<Vec<Choice>>,
    /// Lists of a class and one of its choices that are worth trying together.
    pub groups: Vec<Vec<(usize, usize)>>,
    pub roots: Vec<usize>,
}

struct Search<'a> {
    classes: &'a [Vec<Choice>],
    chosen: Vec<usize>,
    references: Vec<u32>,
    /// The cost of the classes that have references.
    total: i128,
    /// Only classes of one strongly connected component can close a cycle.
    components: Vec<usize>,
}

impl Search<'_> {
    /// Adds or removes one reference, and follows the classes that this brings to life or ends.
    fn refer(&mut self, class: usize, add: bool) {
        let mut pending = vec![class];
        while let Some(class) = pending.pop() {
            let count = &mut self.references[class];
            *count = if add { *count + 1 } else { *count - 1 };
            if *count == u32::from(add) {
                let choice = &self.classes[class][self.chosen[class]];
                self.total += if add { i128::from(choice.cost) } else { -i128::from(choice.cost) };
                pending.extend(&choice.children);
            }
        }
    }

    fn closes_cycle(&self, class: usize, choice: usize) -> bool {
        let (mut pending, mut seen) = (self.classes[class][choice].children.clone(), HashSet::new());
        while let Some(next) = pending.pop() {
            if next == class {
                return true;
            }
            if self.components[next] == self.components[class] && seen.insert(next) {
                pending.extend(&self.classes[next][self.chosen[next]].children);
            }
        }
        false
    }

    /// Gives the choice that was replaced.
    fn switch(&mut self, class: usize, choice: usize) -> usize {
        let old = std::mem::replace(&mut self.chosen[class], choice);
        if self.references[class] > 0 {
            let (before, after) = (&self.classes[class][old], &self.classes[class][choice]);
            self.total += i128::from(after.cost) - i128::from(before.cost);
            // In this order, what both share is never torn down.
            after.children.iter().for_each(|&child| self.refer(child, true));
            before.children.iter().for_each(|&child| self.refer(child, false));
        }
        old
    }

    /// Whether a switch is free of cycles, if need be after another choice for a child that nothing uses yet.
    fn make_way(&mut self, class: usize, choice: usize, undo: &mut Vec<(usize, usize)>) -> bool {
        let (classes, mut is_free) = (self.classes, !self.closes_cycle(class, choice));
        for &child in &classes[class][choice].children {
            for other in 0..classes[child].len() {
                if !is_free && self.references[child] == 0 && !self.closes_cycle(child, other) {
                    undo.push((child, self.switch(child, other)));
                    is_free = !self.closes_cycle(class, choice);
                }
            }
        }
        is_free
    }

    /// Makes the switches, and undoes them unless they lower the total. `undo` gets what it takes to reverse them.
    fn attempt(&mut self, switches: &[(usize, usize)], depth: usize, undo: &mut Vec<(usize, usize)>) -> bool {
        let (before, mark) = (self.total, undo.len());
        for &(class, choice) in switches {
            if self.chosen[class] == choice || !self.make_way(class, choice, undo) {
                continue;
            }
            let children = self.classes[class][choice].children.iter().copied();
            let revived: Vec<usize> = children.filter(|&child| depth > 0 && self.references[child] == 0).collect();
            undo.push((class, self.switch(class, choice)));
            // Their choices may lean on what this switch has just freed.
            for child in revived {
                (0..self.classes[child].len()).for_each(|choice| _ = self.attempt(&[(child, choice)], depth - 1, undo));
            }
        }
        if self.total >= before {
            undo.split_off(mark).into_iter().rev().for_each(|(class, choice)| _ = self.switch(class, choice));
        }
        self.total < before
    }

    /// Finds a class's best choice. One without references is judged as if it had one, ready for a parent to try it.
    fn improve(&mut self, class: usize) -> bool {
        let mut improved = false;
        if self.classes[class].len() > 1 {
            self.refer(class, true);
            (0..self.classes[class].len())
                .for_each(|choice| improved |= self.attempt(&[(class, choice)], LOOK_AHEAD, &mut vec![]));
            self.refer(class, false);
        }
        improved
    }
}

impl Problem {
    /// The classes that the roots need, each with its choice, children first.
    pub fn solve(&self) -> Vec<(usize, usize)> {
        let mut uses = DiGraph::<(), ()>::new();
        self.classes.iter().for_each(|_| _ = uses.add_node(()));
        for (class, choices) in self.classes.iter().enumerate() {
            let children = choices.iter().flat_map(|choice| &choice.children);
            children.for_each(|&child| _ = uses.add_edge(NodeIndex::new(class), NodeIndex::new(child), ()));
        }
        let (mut components, mut order) = (vec![0; self.classes.len()], vec![]);
        for (component, members) in kosaraju_scc(&uses).into_iter().enumerate() {
            members.iter().for_each(|member| components[member.index()] = component);
            order.extend(members.iter().map(|member| member.index()));
        }
        let oldest = |choices: &Vec<Choice>| (0..choices.len()).min_by_key(|&choice| choices[choice].age).unwrap_or(0);
        let chosen = self.classes.iter().map(oldest).collect();
        let mut search =
            Search { classes: &self.classes, chosen, references: vec![0; order.len()], total: 0, components };
        self.roots.iter().for_each(|&root| search.refer(root, true));
        for _ in 0..MOST_PASSES {
            let mut improved = false;
            order.iter().for_each(|&class| improved |= search.improve(class));
            self.groups.iter().for_each(|group| improved |= search.attempt(group, 0, &mut vec![]));
            if !improved {
                break;
            }
        }
        self.schedule(&search.chosen)
    }

    /// Depth first, so that a value is computed close to its first reader.
    fn schedule(&self, chosen: &[usize]) -> Vec<(usize, usize)> {
        let (mut visited, mut order) = (vec![false; chosen.len()], vec![]);
        let mut pending: Vec<(usize, bool)> = self.roots.iter().rev().map(|&root| (root, false)).collect();
        while let Some((class, children_done)) = pending.pop() {
            if children_done {
                order.push((class, chosen[class]));
            } else if !std::mem::replace(&mut visited[class], true) {
                pending.push((class, true));
                pending.extend(self.classes[class][chosen[class]].children.iter().rev().map(|&child| (child, false)));
            }
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use itertools::Itertools;

    fn problem(classes: &[&[(u64, &[usize])]], groups: &[&[(usize, usize)]], roots: &[usize]) -> Problem {
        let choice = |(age, (cost, children)): (usize, &(u64, &[usize]))| Choice {
            cost: *cost,
            children: children.to_vec(),
            age,
        };
        Problem {
            classes: classes.iter().map(|choices| choices.iter().enumerate().map(choice).collect()).collect(),
            groups: groups.iter().map(|group| group.to_vec()).collect(),
            roots: roots.to_vec(),
        }
    }

    /// The cost of a schedule, or `None` if a class comes before one of its children.
    fn cost(problem: &Problem, schedule: &[(usize, usize)]) -> Option<u64> {
        let mut done = HashSet::new();
        schedule.iter().try_fold(0, |total, &(class, choice)| {
            let Choice { cost, children, .. } = &problem.classes[class][choice];
            (children.iter().all(|child| done.contains(child)) && done.insert(class)).then_some(total + cost)
        })
    }

    #[test]
    fn a_shared_value_counts_once() {
        // Counted for each use, class 0 would make recomputing it inside class 1 look cheaper.
        let shared = problem(&[&[(10, &[])], &[(1, &[0]), (8, &[])], &[(1, &[0, 1])]], &[], &[2]);
        assert_eq!(cost(&shared, &shared.solve()), Some(12));
    }

    #[test]
    fn results_of_a_tuple_switch_together() {
        let classes: &[&[(u64, &[usize])]] = &[&[(10, &[]), (0, &[2])], &[(10, &[0]), (0, &[2])], &[(15, &[])]];
        let (apart, together) = (problem(classes, &[], &[0, 1]), problem(classes, &[&[(0, 1), (1, 1)]], &[0, 1]));
        assert_eq!((cost(&apart, &apart.solve()), cost(&together, &together.solve())), (Some(20), Some(15)));
    }

    #[test]
    fn random_problems_come_close_to_brute_force() {
        let (mut random, mut optimal, mut found_total, mut best_total) = (fastrand::Rng::with_seed(7), 0, 0, 0);
        for _ in 0..300 {
            let mut choice = |class: usize, age: usize| {
                // Only later choices may point forwards, and so make cycles.
                let reach = if age == 0 { class } else { 7 };
                let children = (0..random.usize(1..3).min(reach)).map(|_| random.usize(..reach)).collect();
                Choice { cost: random.u64(1..20), children, age }
            };
            let classes =
                (0..7).map(|class| (0..1 + class % 3).map(|age| choice(class, age)).collect_vec()).collect_vec();
            let problem = Problem { classes, groups: vec![], roots: vec![6, 5] };
            let all = problem.classes.iter().map(|choices| 0..choices.len()).multi_cartesian_product();
            let best = all.filter_map(|chosen| cost(&problem, &problem.schedule(&chosen))).min().unwrap();
            let found = cost(&problem, &problem.solve()).expect("the solution has a cycle");
            assert!(found <= cost(&problem, &problem.schedule(&[0; 7])).unwrap());
            (optimal, found_total, best_total) =
                (optimal + u32::from(found == best), found_total + found, best_total + best);
        }
        assert!(
            optimal >= 270 && found_total * 100 <= best_total * 102,
            "{optimal} optimal, {found_total} to {best_total}"
        );
    }
}
