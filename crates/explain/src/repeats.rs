//! Finds the layers of a model by structure: runs of kernels that repeat back to back.

use itertools::Itertools;
use std::{cmp::Reverse, ops::Range};

const LONGEST_LAYER: usize = 512;
/// Folding away fewer rows than this hides more than it saves.
const FEWEST_HIDDEN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Repeat {
    pub start: usize,
    pub length: usize,
    pub times: usize,
}

impl Repeat {
    pub fn all(self) -> Range<usize> {
        self.start..self.start + self.length * self.times
    }

    fn hidden(self) -> usize {
        self.length * self.times.saturating_sub(1)
    }
}

/// Repeats that do not overlap, those that hide most first. Where a layer could start at several items, it starts
/// at the one with the lowest `cut`.
pub(crate) fn find<T: PartialEq>(items: &[T], cut: impl Fn(usize) -> usize) -> Vec<Repeat> {
    // Each stretch over which the items have some period, with that period.
    let mut stretches = vec![];
    for length in 1..=LONGEST_LAYER.min(items.len() / 2) {
        let runs = runs(0..items.len() - length, |at| items[at] == items[at + length]);
        stretches.extend(runs.filter(|run| run.len() >= length).map(|run| (run.start..run.end + length, length)));
    }
    let within =
        |stretch: &Range<usize>, length| Repeat { start: stretch.start, length, times: stretch.len() / length };
    stretches.sort_by_key(|(stretch, length)| Reverse(within(stretch, *length).hidden()));

    let (mut is_taken, mut repeats) = (vec![false; items.len()], vec![]);
    for (stretch, length) in stretches {
        for free in runs(stretch, |at| !is_taken[at]).collect_vec() {
            let mut repeat = within(&free, length);
            if repeat.hidden() >= FEWEST_HIDDEN {
                // Between the first two layers, since less may cross into the first.
                repeat.start +=
                    (0..=free.len() % length).min_by_key(|shift| cut(free.start + shift + length)).unwrap_or(0);
                is_taken[repeat.all()].fill(true);
                repeats.push(repeat);
            }
        }
    }
    repeats
}

/// The longest ranges in which `holds` holds throughout.
fn runs(range: Range<usize>, holds: impl Fn(usize) -> bool) -> impl Iterator<Item = Range<usize>> {
    let singles = range.filter(move |&at| holds(at)).map(|at| at..at + 1);
    singles.coalesce(|run, next| if run.end == next.start { Ok(run.start..next.end) } else { Err((run, next)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(text: &str, cut: fn(u8) -> usize) -> Vec<String> {
        let repeats = find(text.as_bytes(), |at| cut(text.as_bytes()[at]));
        repeats.iter().map(|repeat| format!("{}*{}", &text[repeat.start..][..repeat.length], repeat.times)).collect()
    }

    #[test]
    fn layers_are_the_shortest_period_and_start_at_the_narrowest_cut() {
        assert_eq!(folded("xaabcaabcaabcaabcy", |_| 0), ["aabc*4"]);
        assert_eq!(folded("xbcabcabcabcy", |item| usize::from(item != b'a')), ["abc*3"]);
        assert_eq!(folded("abcabcxdedededey", |_| 0), ["de*4", "abc*2"]);
        assert_eq!(folded("abab", |_| 0), [""; 0]);
        assert_eq!(folded("", |_| 0), [""; 0]);
    }
}
