//! Draws a graph from top to bottom, with each node inside a given horizontal band. The bands are what keeps two
//! graphs level with each other, and what layout libraries cannot be told.

use itertools::Itertools;
use std::fmt::Write;

pub(crate) const NODE_HEIGHT: f32 = 18.0;
const RANK_HEIGHT: f32 = 28.0;
const BAND_MARGIN: f32 = 6.0;
const GAP: f32 = 10.0;
const SWEEPS: usize = 6;
/// How much more a node insists on its place than an edge that passes by.
const NODE_WEIGHT: f32 = 50.0;
/// Keeps a long graph from drifting sideways.
const PULL_TO_THE_MIDDLE: f32 = 0.15;

/// Comes after its sources, none of which is in a later band.
pub(crate) struct Node {
    pub band: usize,
    pub width: f32,
    pub sources: Vec<usize>,
}

/// The top and the height of a band.
pub(crate) type Band = (f32, f32);

/// Nodes on ranks, which are lines across the drawing.
pub(crate) struct Ranked<'a> {
    nodes: &'a [Node],
    ranks: Vec<usize>,
    /// How many each band has.
    counts: Vec<usize>,
}

pub(crate) struct Layout {
    pub width: f32,
    pub centres: Vec<(f32, f32)>,
    /// As one SVG path.
    pub edges: String,
}

/// The room on one rank for a node, or for the lane in which its value passes to later ones.
#[derive(Default)]
struct Slot {
    rank: usize,
    x: f32,
    /// Zero for a lane.
    width: f32,
    above: Vec<usize>,
    below: Vec<usize>,
}

impl Slot {
    fn is_lane(&self) -> bool {
        self.width == 0.0
    }

    fn weight(&self) -> f32 {
        if self.is_lane() { 1.0 } else { NODE_WEIGHT }
    }
}

impl<'a> Ranked<'a> {
    /// Each node goes as low in its band as it can, and so next to what reads it.
    pub fn new(nodes: &'a [Node], bands: usize) -> Self {
        let (mut heights, mut counts) = (vec![0; nodes.len()], vec![0; bands]);
        for (index, node) in nodes.iter().enumerate().rev() {
            counts[node.band] = counts[node.band].max(heights[index] + 1);
            for &source in node.sources.iter().filter(|&&source| nodes[source].band == node.band) {
                heights[source] = heights[source].max(heights[index] + 1);
            }
        }
        let ends = counts.iter().scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        let ends = ends.collect_vec();
        let ranks = nodes.iter().zip(heights).map(|(node, height)| ends[node.band] - 1 - height).collect();
        Self { nodes, ranks, counts }
    }

    pub fn least_height(&self, band: usize) -> f32 {
        self.counts[band] as f32 * RANK_HEIGHT + 2.0 * BAND_MARGIN
    }

    /// A slot for each node, in their order, and then the lanes. All readers of a node share its lane.
    fn slots(&self) -> Vec<Slot> {
        let own = |(node, &rank): (&Node, &usize)| Slot { rank, width: node.width, ..Slot::default() };
        let mut slots = self.nodes.iter().zip(&self.ranks).map(own).collect_vec();
        let link = |slots: &mut [Slot], above: usize, below: usize| {
            slots[above].below.push(below);
            slots[below].above.push(above);
        };
        let mut lane_ends = (0..slots.len()).collect_vec();
        for reader in (0..self.nodes.len()).sorted_by_key(|&node| self.ranks[node]) {
            for &source in &self.nodes[reader].sources {
                let end = &mut lane_ends[source];
                for rank in slots[*end].rank + 1..self.ranks[reader] {
                    let lane = slots.len();
                    slots.push(Slot { rank, ..Slot::default() });
                    link(&mut slots, std::mem::replace(end, lane), lane);
                }
                link(&mut slots, *end, reader);
            }
        }
        slots
    }

    pub fn place(&self, bands: &[Band]) -> Layout {
        let centred = |(&(top, height), &count): (&Band, &usize)| {
            (0..count).map(move |rank| top + height / 2.0 + (rank as f32 - (count - 1) as f32 / 2.0) * RANK_HEIGHT)
        };
        let ys = bands.iter().zip(&self.counts).flat_map(centred).collect_vec();
        let (mut slots, mut ranks) = (self.slots(), vec![vec![]; ys.len()]);
        slots.iter().enumerate().rev().for_each(|(index, slot)| ranks[slot.rank].push(index));
        for sweep in 0..SWEEPS {
            ranks.iter_mut().for_each(|rank| arrange(&mut slots, rank, sweep));
            ranks.reverse();
        }

        let sides = slots.iter().flat_map(|slot| [slot.x - slot.width / 2.0, slot.x + slot.width / 2.0]);
        let (left, right) = sides.minmax().into_option().unwrap_or_default();
        let centre = |slot: &Slot| ((slot.x - left + GAP).round(), ys[slot.rank]);
        let (mut edges, half) = (String::new(), NODE_HEIGHT / 2.0);
        for slot in &slots {
            let (x, y) = centre(slot);
            if slot.is_lane() {
                _ = write!(edges, "M{x} {}v{NODE_HEIGHT}", y - half);
            }
            for (to_x, to_y) in slot.below.iter().map(|&below| centre(&slots[below])) {
                let middle = (y + to_y) / 2.0;
                _ = write!(edges, "M{x} {}C{x} {middle} {to_x} {middle} {to_x} {}", y + half, to_y - half);
            }
        }
        let centres = slots[..self.nodes.len()].iter().map(centre).collect();
        Layout { width: (right - left + 2.0 * GAP).ceil(), centres, edges }
    }
}

/// Moves the slots of one rank towards their neighbours above, or in odd sweeps below, and then apart.
fn arrange(slots: &mut [Slot], rank: &mut [usize], sweep: usize) {
    for &index in rank.iter() {
        let slot = &slots[index];
        let near = if sweep.is_multiple_of(2) { &slot.above } else { &slot.below }.iter().map(|&near| &slots[near]);
        // Once it has a side, a lane follows only itself, which makes it straight.
        let followed = near.filter(|near| sweep == 0 || !slot.is_lane() || near.is_lane());
        let (sum, weight) =
            followed.fold((0.0, 0.0), |(sum, all), near| (sum + near.x * near.weight(), all + near.weight()));
        if weight > 0.0 {
            slots[index].x = sum / weight * if slot.is_lane() { 1.0 } else { 1.0 - PULL_TO_THE_MIDDLE };
        }
    }
    rank.sort_by(|&a, &b| slots[a].x.total_cmp(&slots[b].x));

    // Slots that would overlap join in a block, which settles at the weighted mean of where they want to be.
    let (mut blocks, mut offsets, mut end) = (Vec::<(usize, f32, f32)>::new(), vec![], 0.0);
    for slot in rank.iter().map(|&index| &slots[index]) {
        let offset = end + slot.width / 2.0;
        let (mut count, mut sum, mut weight) = (1, (slot.x - offset) * slot.weight(), slot.weight());
        while let Some(last) = blocks.pop_if(|last| last.1 / last.2 > sum / weight) {
            (count, sum, weight) = (count + last.0, sum + last.1, weight + last.2);
        }
        blocks.push((count, sum, weight));
        offsets.push(offset);
        end += slot.width + GAP;
    }
    let shifts = blocks.into_iter().flat_map(|(count, sum, weight)| std::iter::repeat_n(sum / weight, count));
    for ((&index, offset), shift) in rank.iter().zip(offsets).zip(shifts) {
        slots[index].x = offset + shift;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_stay_in_their_bands_below_their_sources_and_apart() {
        let sources = |index: usize| (0..index).filter(|source| (index * 7 + source * 3).is_multiple_of(11)).collect();
        let nodes =
            (0..60).map(|at| Node { band: at / 12, width: 20.0 + at as f32, sources: sources(at) }).collect_vec();
        let ranked = Ranked::new(&nodes, 6);
        let bands = (0..6).map(|band| (1000.0 * band as f32, ranked.least_height(band))).collect_vec();
        let Layout { width, centres, .. } = ranked.place(&bands);
        for (node, &(x, y)) in nodes.iter().zip(&centres) {
            let (top, height) = bands[node.band];
            assert!(top < y && y < top + height && node.width / 2.0 < x && x < width - node.width / 2.0);
            assert!(node.sources.iter().all(|&source| centres[source].1 + NODE_HEIGHT < y));
        }
        for ((a, at), (b, other)) in nodes.iter().zip(&centres).tuple_combinations() {
            assert!(at.1 != other.1 || (at.0 - other.0).abs() > (a.width + b.width) / 2.0);
        }
    }
}
