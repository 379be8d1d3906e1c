//! The runs as JUnit XML, with a test case for each.

use super::outcome::Outcome;
use super::runner::Runner;

/// XML has no way to write most control characters.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '&' | '<' | '>' | '"' | '\t' => format!("&#{};", u32::from(c)),
        '\n' => c.into(),
        _ if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') => {
            char::REPLACEMENT_CHARACTER.into()
        }
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

fn test_case(runner: &Runner<'_>, Outcome { trial, time, failure, .. }: &Outcome) -> String {
    let (test, name, time) = (escaped(&runner.test()), trial.name(), time.as_secs_f64());
    let head = format!(r#"    <testcase classname="{test}" name="{name}" time="{time:.3}""#);
    let Some(failure) = failure else { return head + "/>\n" };
    let lines =
        failure.explanation.iter().cloned().chain([format!("repeat: {}", runner.repeat(*trial))]);
    format!(
        "{head}>\n      <failure type=\"{kind}\" message=\"{kind}: {}\">{}</failure>\n      \
         <system-out>{}</system-out>\n    </testcase>\n",
        escaped(&failure.summary),
        escaped(&lines.collect::<Vec<_>>().join("\n")),
        escaped(&failure.output.join("\n")),
        kind = failure.kind.name(),
    )
}

pub fn document(runner: &Runner<'_>, outcomes: &[Outcome]) -> String {
    let failures = outcomes.iter().filter(|outcome| outcome.failure.is_some()).count();
    let time: std::time::Duration = outcomes.iter().map(|outcome| outcome.time).sum();
    let totals = format!(
        r#"tests="{}" failures="{failures}" errors="0" time="{:.3}""#,
        outcomes.len(),
        time.as_secs_f64()
    );
    let cases: String = outcomes.iter().map(|outcome| test_case(runner, outcome)).collect();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {totals}>\n  \
         <testsuite name=\"softverbs explore\" {totals}>\n{cases}  </testsuite>\n</testsuites>\n"
    )
}
