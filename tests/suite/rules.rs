//! Runs the cases in `tests/rules`. A case is a graph in text under a line `== what it shows`, with these comments:
//!
//! - `# kernels: a b`: the kernels that it compiles to, in any order.
//! - `# fires: rule ...`: rules that it needs; without any one of them it compiles to something else.
//! - `# never: rule ...`: rules that it tempts; without any one of them it compiles to the same.
//! - `# missed: words`: part of a reason in the report.
//! - `# db: 40`: how closely fused and unfused must agree, where rounding to codes allows less than usual.

use itertools::Itertools;
use qfuse::report::Report;
use qfuse::{Cpu, Isa, Options, compile_graph, rule_names};
use qfuse_tests::{agreement, feed, graph, rule_cases, run};

fn words<'a>(case: &'a str, key: &str) -> Vec<&'a str> {
    case.lines().filter_map(|line| line.strip_prefix(&format!("# {key}:"))).flat_map(str::split_whitespace).collect()
}

fn check(case: &str) -> Result<(), String> {
    let plain = graph(case);
    let compile = |disabled: &[&str]| {
        let options =
            Options { disabled_rules: disabled.iter().map(|rule| rule.to_string()).collect(), ..Options::default() };
        compile_graph(&plain, &options).unwrap()
    };
    let model = compile(&[]);
    let fused = &model.graph;
    let expect = |holds: bool, what: String| if holds { Ok(()) } else { Err(format!("{what}\n{fused}")) };
    let report = Report::new(&model);
    let kernels = report.kernels.iter().map(|kernel| kernel.op.as_str()).sorted().collect_vec();
    expect(
        kernels == words(case, "kernels").into_iter().sorted().collect_vec(),
        format!("kernels: {}", kernels.join(" ")),
    )?;
    for (key, changes) in [("fires", true), ("never", false)] {
        for rule in words(case, key) {
            expect(
                (compile(&[rule]).graph.to_string() != fused.to_string()) == changes,
                format!("{key}: {rule} does not hold"),
            )?;
        }
    }
    let missed = words(case, "missed").join(" ");
    expect(
        missed.is_empty() || report.not_fused.iter().any(|miss| miss.reason.contains(&missed)),
        format!("{:?}", report.not_fused),
    )?;

    let least = words(case, "db").first().map_or(100.0, |db| db.parse().unwrap());
    let expanded = fused.unfused(&Cpu::default()).unwrap();
    for (isa, (batch, length)) in Isa::available().cartesian_product([(2, 19), (1, 1), (3, 0)]) {
        let (cpu, feed) = (Cpu::new(Some(isa), None), feed(&plain, batch, length));
        let wanted = run(&plain, cpu, &feed);
        for (form, graph) in [("fused", fused), ("expanded", &expanded)] {
            let db = agreement(&run(graph, cpu, &feed), &wanted);
            expect(db >= least, format!("{form} agrees to {db:.1} dB on {isa} at {batch}x{length}"))?;
        }
    }
    Ok(())
}

#[test]
fn every_case_compiles_as_stated_and_keeps_its_meaning() {
    let failure = |case: &String| check(case).err().map(|why| format!("{}: {why}", case.lines().next().unwrap()));
    let failures = rule_cases().iter().filter_map(failure).collect_vec();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_rule_has_a_case_where_it_fires_and_one_where_it_must_not() {
    for key in ["fires", "never"] {
        let cases = rule_cases();
        let untested =
            rule_names().into_iter().filter(|rule| cases.iter().all(|case| !words(case, key).contains(rule)));
        assert_eq!(untested.collect_vec(), [""; 0], "no case says {key}");
    }
}
