//! The rules, by topic. A rule is a name, its spellings as patterns, and a function that checks the conditions and
//! builds the equal form. That both sides have one type and shape is checked for it.

mod activation;
mod attention;
mod chain;
mod embedding;
mod ending;
mod half;
mod heads;
mod linear;
mod norm;
mod normalise;
mod propagation;
mod quantized;
mod static_attention;
mod tokens;

pub(crate) use attention::ABSORBING;

use crate::rule::Rule;

fn stage<const N: usize>(topics: [fn() -> Vec<Rule>; N]) -> Vec<Rule> {
    topics.into_iter().flat_map(|topic| topic()).collect()
}

/// The stages before quantization.
pub(crate) fn recognising() -> Vec<Vec<Rule>> {
    let (commuting, moving_codes) = (normalise::commuting, quantized::rules);
    let norms = stage([norm::rules, activation::rules, tokens::rules]);
    let attentions = stage([attention::rules, static_attention::rules, half::attention_rules]);
    let around_norms =
        stage([norm::residual_rules, half::norm_rules, tokens::row_rules, embedding::rules, ending::norm_rules]);
    [
        [stage([commuting, normalise::rules, moving_codes, propagation::rules]), norms, attentions],
        [heads::rules(), half::moving_casts(), vec![]],
        [stage([commuting, moving_codes, quantized::product_rules]), linear::rules(), around_norms],
    ]
    .map(|topics| topics.into_iter().flatten().collect())
    .into()
}

/// The stages after it.
pub(crate) fn finishing() -> Vec<Vec<Rule>> {
    vec![stage([ending::norm_rules, ending::product_rules, chain::rules])]
}

/// `?name0 ?name1 ...`
fn variables(name: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("?{name}{index}")).collect()
}

fn borrowed(variables: &[String]) -> Vec<&str> {
    variables.iter().map(String::as_str).collect()
}
