//! Changes each rule's cases at random, so that most are near misses, and checks that fusing never changes a result.

use fastrand::Rng;
use itertools::Itertools;
use qfuse::{Cpu, Options, Session, compile_graph};
use qfuse_tests::{agreement, feed, rule_cases, try_graph};

const VARIANTS_OF_EACH: usize = 12;
const SIMILAR: [&[&str]; 10] = [
    &["add", "sub", "mul", "max"],
    &["relu", "tanh", "sigmoid", "erf", "neg", "abs"],
    &["mean", "sum"],
    &["layer", "rms"],
    &["0,2,1,3", "0,2,3,1", "0,1,3,2", "2,0,1,3"],
    &["\"axis\":2", "\"axis\":1"],
    &["\"start\":2", "\"start\":1"],
    &["f32[b,s,", "f32[b,1,", "f32[1,s,"],
    &["b,1,1,s", "b,2,s,s", "s", "b,1,s,1"],
    &["\"i8\"", "\"u8\""],
];

fn mutate(lines: &mut Vec<String>, random: &mut Rng) -> Option<()> {
    let at = random.choice(lines.iter().positions(|line| line.contains(" = ")).collect_vec())?;
    let mut words = lines[at].split(' ').map(String::from).collect_vec();
    let operand = random.usize(3..words.len());
    match random.u8(..5) {
        0 => lines.push(format!("output inner{at} {}", words[0])),
        1 => words[3..].reverse(),
        2 => words[operand] = (words[operand].parse::<f32>().ok()? * random.choice([1.01, -1.0, 2.0])?).to_string(),
        3 => {
            words[operand] =
                random.choice(lines[..at].iter().filter_map(|line| line.split_once(" = ")).collect_vec())?.0.into()
        }
        _ => {
            let found =
                SIMILAR.iter().flat_map(|set| set.iter().map(move |old| (*old, *set))).filter(|(old, _)| old.len() > 1);
            let (old, set) = random.choice(found.filter(|(old, _)| lines[at].contains(old)).collect_vec())?;
            words = vec![lines[at].replacen(old, random.choice(set)?, 1)];
        }
    }
    lines[at] = words.join(" ");
    Some(())
}

/// `None` if the change made the graph invalid.
fn agreement_of(text: &str) -> Option<f64> {
    let plain = try_graph(text).ok()?;
    let feed = feed(&plain, 2, 8);
    let wanted = Session::new(&plain, Cpu::default()).ok()?.run(&feed).ok()?;
    let fused = compile_graph(&plain, &Options::default()).unwrap_or_else(|error| panic!("{error:#}\n{text}")).graph;
    Some(agreement(&qfuse_tests::run(&fused, Cpu::default(), &feed), &wanted))
}

#[test]
fn fused_and_unfused_agree_around_every_pattern() {
    let (mut random, mut valid, mut failures) = (Rng::with_seed(3), 0, vec![]);
    for (case, _) in rule_cases().iter().cartesian_product(0..VARIANTS_OF_EACH) {
        let mut lines = case.lines().map(String::from).collect_vec();
        for _ in 0..random.usize(1..3) {
            while mutate(&mut lines, &mut random).is_none() {}
        }
        let text = lines.join("\n");
        // A value on a rounding boundary may go either way.
        let least = if ["quantize", "f16"].iter().any(|word| text.contains(word)) { 33.0 } else { 85.0 };
        if let Some(db) = agreement_of(&text) {
            valid += 1;
            failures.extend((db < least).then(|| format!("{db:.1} dB:\n{text}")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(valid > 500, "only {valid} variants were valid");
}
