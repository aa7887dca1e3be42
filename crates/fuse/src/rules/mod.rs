//! The rules, by topic. A rule is a name, its spellings as patterns, and a function that checks the conditions and
//! builds the equal form. That both sides have one type and shape is checked for it.

mod activation;
mod attention;
mod chain;
mod embedding;
mod ending;
mod heads;
mod linear;
mod norm;
mod normalise;
mod quantized;

use crate::rule::Rule;

fn stage<const N: usize>(topics: [fn() -> Vec<Rule>; N]) -> Vec<Rule> {
    topics.into_iter().flat_map(|topic| topic()).collect()
}

/// The stages before quantization.
pub(crate) fn recognising() -> Vec<Vec<Rule>> {
    vec![
        stage([
            normalise::commuting,
            normalise::rules,
            quantized::rules,
            norm::rules,
            activation::rules,
            attention::rules,
        ]),
        stage([heads::rules]),
        stage([
            normalise::commuting,
            quantized::rules,
            quantized::product_rules,
            linear::rules,
            norm::residual_rules,
            embedding::rules,
        ]),
    ]
}

/// The stages after it.
pub(crate) fn finishing() -> Vec<Vec<Rule>> {
    vec![stage([ending::rules, chain::rules])]
}

/// `?name0 ?name1 ...`
fn variables(name: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("?{name}{index}")).collect()
}

fn borrowed(variables: &[String]) -> Vec<&str> {
    variables.iter().map(String::as_str).collect()
}
